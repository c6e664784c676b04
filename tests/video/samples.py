"""One scene in many codecs and containers, with a keyframe about every second."""

from functools import cache

from ctxviolence.video.reader import VideoReader
from tests.footage import encode_video, make_scene

FRAME_COUNT = 150


def make_x264_encoder(extra_params=""):
    return "libx264", {"crf": "20", "x264-params": f"keyint=25:scenecut=0:b-adapt=0:{extra_params}"}


def make_x265_encoder(extra_params=""):
    params = f"log-level=none:pools=none:keyint=25:scenecut=0:b-adapt=0:{extra_params}"
    return "libx265", {"crf": "20", "preset": "ultrafast", "x265-params": params}


VPX_OPTIONS = {"g": "25", "cpu-used": "8", "deadline": "realtime"}
ENCODERS = {
    "plain.mp4": make_x264_encoder("bframes=0"),
    "plain.ts": make_x264_encoder("bframes=0"),
    "plain.h264": make_x264_encoder("bframes=0"),
    **{
        f"b.{suffix}": make_x264_encoder()
        for suffix in ("mp4", "mkv", "ts", "flv", "avi", "h264", "mpg")
    },
    **{f"open.{suffix}": make_x264_encoder("open-gop=1") for suffix in ("mp4", "ts", "h264")},
    "interlaced.ts": make_x264_encoder("tff=1"),
    "matrices.mkv": make_x264_encoder("cqm=jvt:slices=3"),
    "refresh.mkv": make_x264_encoder("intra-refresh=1:bframes=0"),
    "plain-hevc.mp4": make_x265_encoder("bframes=0:open-gop=0"),
    **{f"open-hevc.{suffix}": make_x265_encoder() for suffix in ("mp4", "ts", "hevc")},
    "mpeg2.mpg": ("mpeg2video", {"g": "24", "bf": "2"}),
    "mpeg4.avi": ("mpeg4", {"g": "24", "bf": "2"}),
    "wmv2.wmv": ("wmv2", {"g": "25"}),
    "vp8.webm": ("libvpx", VPX_OPTIONS),
    "vp9.webm": ("libvpx-vp9", VPX_OPTIONS),
    "av1.mkv": ("libsvtav1", {"crf": "30", "preset": "12", "g": "25"}),
}


@cache
def get_sample_frames():
    return make_scene("violent", FRAME_COUNT)


def write_sample(name, directory):
    codec, options = ENCODERS[name]
    return encode_video(directory / name, get_sample_frames(), codec, options=options)


def read_pixels(path, start_seconds=0, **reader_options):
    """Return each frame's pixels by timestamp, and the reader."""
    video = VideoReader(path, **reader_options)
    frames = video.read_frames(start_seconds)
    return {frame.timestamp: frame.av_frame.to_ndarray().tobytes() for frame in frames}, video
