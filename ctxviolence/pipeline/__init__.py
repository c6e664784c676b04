"""Builds recipes from options, and computes and stores the embeddings of clips."""
