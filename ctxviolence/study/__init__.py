"""For researchers: scoring classifiers, auditing datasets, fine-tuning, and their report."""
