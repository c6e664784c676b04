"""Decoded frames, which are rotated upright, scaled and masked on demand."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageDraw, ImageFilter

from ctxviolence.support.arrays import Array, BoolArray, FloatArray, UInt8Image
from ctxviolence.support.errors import OptionError

Polygon = tuple[tuple[float, float], ...]  # the vertices' (x, y), as fractions from the top left
Polygons = tuple[Polygon, ...]

# libswscale widens its bilinear filter when downscaling, so it is antialiased.
_BILINEAR = 0x2
_FULL_CHROMA = 0x2000
_ACCURATE_ROUNDING = 0x40000
_SCALE_FLAGS = _BILINEAR | _FULL_CHROMA | _ACCURATE_ROUNDING
_MAX_NATIVE_SHORT_SIDE = 1440
_MASK_MARGIN_PIXELS = 2  # scaling blurs a polygon's content this far beyond its edge
_VALIDATION_GRID_SIDE = 90


class Size(NamedTuple):
    width: int
    height: int


class Orientation(NamedTuple):
    """The operations, in order, that make a stored frame upright."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False

    @staticmethod
    def from_frame(frame: av.VideoFrame) -> Orientation:
        matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
        if matrix is None:
            return Orientation()
        # The matrix maps a stored (x, y) to a displayed (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            return Orientation(True, c < 0, b < 0)
        return Orientation(False, a < 0, d < 0)


@dataclass
class Geometry:
    """A video's shape, taken from its first frame. Later frames are scaled to match."""

    size: Size  # upright, in source pixels
    aspect_ratio: float  # width over height, as displayed
    orientation: Orientation
    ignored_polygons: Polygons = ()  # black in every rendered frame
    _scalers: dict[tuple[Size, str, int], VideoReformatter] = field(default_factory=dict)

    @staticmethod
    def from_frame(frame: av.VideoFrame, pixel_aspect: float = 1.0) -> Geometry:
        orientation = Orientation.from_frame(frame)
        ratio = frame.width * pixel_aspect / frame.height
        if orientation.transpose:
            return Geometry(Size(frame.height, frame.width), 1 / ratio, orientation)
        return Geometry(Size(frame.width, frame.height), ratio, orientation)

    def compute_scaled_size(self, short_side: int, max_long_side: float = float("inf")) -> Size:
        """Return the displayed size, in square pixels, at `short_side` or `max_long_side`."""
        ratio = max(self.aspect_ratio, 1 / self.aspect_ratio)
        long_side = min(short_side * ratio, max_long_side)
        sides = round(long_side), round(long_side / ratio)
        return Size(*sides) if self.aspect_ratio >= 1 else Size(*reversed(sides))

    def render_frame(
        self, frame: av.VideoFrame, size: Size, pixel_format: str, flags: int
    ) -> Array:
        transpose, mirror, flip = self.orientation
        width, height = size[::-1] if transpose else size
        scaler_key = (size, pixel_format, threading.get_ident())
        scaler = self._scalers.setdefault(scaler_key, VideoReformatter())
        scaled = scaler.reformat(frame, width, height, pixel_format, interpolation=flags, threads=1)
        pixels = scaled.to_ndarray()
        if transpose:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: -1 if flip else 1, :: -1 if mirror else 1]
        if self.ignored_polygons:
            pixels = pixels.copy()  # unscaled pixels are a view of the decoder's buffer
            pixels[rasterize_polygons(self.ignored_polygons, *size)] = 0
        return np.ascontiguousarray(pixels)

    def compute_ignored_cells(self, side: int) -> BoolArray:
        """Return which cells of a `side` × `side` grid over the unrotated frame are ignored."""
        transpose, mirror, flip = self.orientation
        cells = rasterize_polygons(self.ignored_polygons, side, side, 1)
        cells = cells[:: -1 if flip else 1, :: -1 if mirror else 1]
        return cells.T if transpose else cells


@dataclass(frozen=True)
class DecodedFrame:
    """A decoded frame with its timing. It is converted to an array only on request."""

    av_frame: av.VideoFrame
    geometry: Geometry
    index: int  # among the file's frames, from 0
    timestamp: float  # in seconds from the file's start
    duration: float  # the nominal frame interval, in seconds
    _gray_cache: dict[Size, FloatArray] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def quantization_step(self) -> float:
        """The difference between adjacent levels of the source, on a scale of 0 to 255."""
        return float(2.0 ** min(0, 8 - self.av_frame.format.components[0].bits))

    def to_rgb(self, size: Size) -> UInt8Image:
        return self.geometry.render_frame(self.av_frame, size, "rgb24", _SCALE_FLAGS)

    def to_gray(self, size: Size) -> FloatArray:
        """Return gray levels from 0 to 255, with the precision of a 16-bit source."""
        if size not in self._gray_cache:  # overlapping windows request each frame twice
            levels = self.geometry.render_frame(self.av_frame, size, "gray16le", _BILINEAR)
            self._gray_cache[size] = np.divide(levels, 257, dtype=np.float32)
        return self._gray_cache[size]

    def to_native_rgb(self) -> Array:
        """Return RGB at the source's resolution, up to short side 1440: uint16 if over 8 bits."""
        width, height = self.geometry.size
        scale = min(1, _MAX_NATIVE_SHORT_SIDE / min(width, height))
        size = Size(round(width * scale), round(height * scale))
        pixel_format = "rgb24" if self.quantization_step == 1 else "rgb48le"
        return self.geometry.render_frame(self.av_frame, size, pixel_format, _BILINEAR)

    def remove_mask(self) -> DecodedFrame:
        """Return a copy without ignored polygons, for display."""
        return replace(self, geometry=replace(self.geometry, ignored_polygons=()))


def wrap_rgb_frames(frames: Iterable[UInt8Image], fps: float) -> Iterator[DecodedFrame]:
    """Wrap RGB arrays that are already in memory."""
    geometry = None
    for index, pixels in enumerate(map(np.asarray, frames)):
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise OptionError(
                f"frames must be uint8 RGB (H, W, 3), not {pixels.dtype} {pixels.shape}"
            )
        av_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        geometry = geometry or Geometry.from_frame(av_frame)
        yield DecodedFrame(av_frame, geometry, index, index / fps, 1 / fps)
    if geometry is None:
        raise OptionError("there are no frames")


def mask_polygons(frames: Iterable[DecodedFrame], polygons: Polygons) -> Iterator[DecodedFrame]:
    """Black out `polygons`, such as a television or a road, in the frames of one video."""
    geometry = None
    for frame in frames:
        geometry = geometry or replace(frame.geometry, ignored_polygons=polygons)
        yield replace(frame, geometry=geometry) if polygons else frame


@lru_cache(maxsize=256)
def rasterize_polygons(
    polygons: Polygons, width: int, height: int, margin: int = _MASK_MARGIN_PIXELS
) -> BoolArray:
    """Return the mask of `polygons` in an upright frame, dilated by `margin` pixels."""
    image = Image.new("L", (width, height))
    for polygon in polygons:
        vertices = [(x * (width - 1), y * (height - 1)) for x, y in polygon]
        ImageDraw.Draw(image).polygon(vertices, fill=1)
    return np.asarray(image.filter(ImageFilter.MaxFilter(2 * margin + 1)) if margin else image) > 0


def check_polygons(polygons: Polygons) -> None:
    """Raise `ValueError` for a self-intersecting or degenerate polygon, or a full-frame mask."""
    for number, polygon in enumerate(polygons, 1):
        if _is_self_intersecting(polygon):
            raise ValueError(
                f"polygon {number} crosses itself; list its corners in order around it"
            )
        if np.linalg.matrix_rank(np.subtract(polygon, polygon[0]), tol=1e-6) < 2:
            raise ValueError(f"polygon {number} is a line; give the corners of an area")
    if rasterize_polygons(polygons, _VALIDATION_GRID_SIDE, _VALIDATION_GRID_SIDE).mean() > 0.99:
        raise ValueError("it covers the whole frame; list what to ignore, not what to watch")


def _is_self_intersecting(polygon: Polygon) -> bool:
    points = [complex(*vertex) for vertex in polygon]
    edges = list(zip(points, points[1:] + points[:1], strict=True))
    return any(
        _are_on_opposite_sides(*first, *second) and _are_on_opposite_sides(*second, *first)
        for first in edges
        for second in edges
    )


def _are_on_opposite_sides(a: complex, b: complex, c: complex, d: complex) -> bool:
    """Return True if the line through `a` and `b` separates `c` from `d`."""
    rotation = (b - a).conjugate()
    return ((c - a) * rotation).imag * ((d - a) * rotation).imag < -1e-12
