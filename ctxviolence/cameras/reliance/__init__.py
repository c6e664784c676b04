"""Measuring whether a trained model uses the background."""
