"""Indexing recordings, and embedding their windows into the store."""
