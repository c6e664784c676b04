"""Cutting footage into windows, gating them by motion, and embedding them."""
