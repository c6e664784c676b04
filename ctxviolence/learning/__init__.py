"""Classifiers, folds, groups of related clips and metrics, shared by `study` and `cameras`."""
