"""Context removal: which boxes are selected at a σ, and the masked frames that result."""
