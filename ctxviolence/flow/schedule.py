"""TV-L1's parameters, shared by every implementation."""

from dataclasses import dataclass

TAU = 0.25
LAMBDA = 0.15
THETA = 0.3
_MIN_PYRAMID_SIDE = 16

# Weights of the four taps around a sample (columns), as polynomials in its fraction (rows: t^0..3).
Taps = tuple[tuple[float, float, float, float], ...]
BICUBIC: Taps = (
    (0, 1, 0, 0),
    (-0.75, 0, 0.75, 0),
    (1.5, -2.25, 1.5, -0.75),
    (-0.75, 1.25, -1.25, 0.75),
)
BILINEAR: Taps = ((0, 1, 0, 0), (0, -1, 1, 0), (0, 0, 0, 0), (0, 0, 0, 0))


@dataclass(frozen=True)
class SolverSchedule:
    """The solver's scales and iteration counts. A round is a median filter, then iterations."""

    scale_step: float
    warps: tuple[int, ...]  # one entry per scale, finest first
    taps: Taps
    rounds: int
    iterations: int
    median_size: int
    tolerance: float  # a warp ends when the root-mean-square update is under this, in pixels

    def compute_pyramid_sizes(self, height: int, width: int) -> list[tuple[int, int]]:
        """Return the pyramid's heights and widths, finest first."""
        sizes = [(height, width)]
        while len(sizes) < len(self.warps):
            height = round(height * self.scale_step)
            width = round(width * self.scale_step)
            if min(height, width) < _MIN_PYRAMID_SIDE:
                break
            sizes.append((height, width))
        return sizes


EXACT_SCHEDULE = SolverSchedule(
    0.8, (5,) * 5, BICUBIC, rounds=10, iterations=30, median_size=5, tolerance=0.01
)
FAST_SCHEDULE = SolverSchedule(
    0.5, (1, 3, 3, 3), BILINEAR, rounds=1, iterations=20, median_size=3, tolerance=0.01
)
