"""The Bus Violence paper's baselines: networks trained on one dataset and tested on another."""
