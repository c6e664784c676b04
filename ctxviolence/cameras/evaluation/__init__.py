"""Measuring a model's recall and false alarm rate on labelled footage."""
