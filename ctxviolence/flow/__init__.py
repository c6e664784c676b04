"""Dense optical flow by TV-L1."""

from ctxviolence.flow.methods import tvl1

__all__ = ["tvl1"]
