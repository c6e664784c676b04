"""Loads labelled clips from directories in their published layouts, or from manifests."""
