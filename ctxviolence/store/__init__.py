"""The SQLite cache of tracks and embeddings, keyed by content hash and recipe."""
