"""Watching live cameras, and sending alerts."""
