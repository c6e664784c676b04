"""Detecting incidents in recordings, and saving them to an archive."""
