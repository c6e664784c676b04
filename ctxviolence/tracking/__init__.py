"""Person detection and tracking. Boxes are (left, top, right, bottom) throughout."""
