"""Training a model on labelled clips, and calibrating it to a camera."""
