"""Writing H.264 files that play in a browser."""

import os
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain

import av
import numpy as np

from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.errors import VideoError
from ctxviolence.support.files import PathLike, atomic_write
from ctxviolence.video.clip import FPS


def write_video(
    path: PathLike,
    frames: Iterable[UInt8Image],
    *,
    fps: float = FPS,
    crf: int = 23,
    private: bool = False,
) -> None:
    """Write RGB frames atomically. A lower `crf` (x264's constant rate factor) is higher quality.

    With `private`, other users cannot read the file.
    """
    frames = iter(frames)
    first_frame = next(frames)
    height, width = (side - side % 2 for side in first_frame.shape[:2])  # 4:2:0 needs even sides
    try:
        with (
            atomic_write(path, private=private) as temporary_path,
            av.open(f"file:{temporary_path}", "w", options={"movflags": "+faststart"}) as container,
        ):
            rate = Fraction(fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate)
            assert isinstance(stream, av.VideoStream)
            codec = stream.cctx
            codec.options = {"crf": str(crf), "preset": "veryfast"}
            codec.width = width
            codec.height = height
            codec.pix_fmt = "yuv420p"
            for pixels in chain([first_frame], frames):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[:height, :width]))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    except OSError as error:
        raise VideoError(
            f"it cannot be written ({error.strerror or error})", os.fspath(path)
        ) from error
    except (av.FFmpegError, ValueError) as error:
        raise VideoError(
            f"it cannot be written as H.264 ({error}); try .mp4", os.fspath(path)
        ) from error
