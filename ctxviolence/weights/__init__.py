"""Sources of weight files, and the directory that stores them."""
