"""Videos with sound, and their packets. These use PyAV directly, and not the package."""

import av
import numpy as np

from tests.footage import encode_video

SAMPLE_RATE = 8000
SECRET_TITLE = "a private title"


def write_video_with_audio(path, frames, audio_codec="pcm_alaw", **encode_options):
    """Write `frames` at 25 fps, by default with B-frames and a keyframe a second, with noise."""
    encode_options.setdefault("options", {"crf": "14", "g": "25", "sc_threshold": "0"})
    silent_path = encode_video(path.with_name(".silent.mkv"), frames, **encode_options)
    rate = {"libopus": 48000, "g722": 16000}.get(audio_codec, SAMPLE_RATE)
    noise = np.random.default_rng(0).integers(-9000, 9000, (1, len(frames) * rate // 25), np.int16)
    with av.open(silent_path) as source, av.open(path, "w") as output:
        output.metadata["title"] = SECRET_TITLE
        video = output.add_stream_from_template(source.streams.video[0], opaque=True)
        video.metadata["title"] = video.metadata["handler_name"] = SECRET_TITLE
        audio = output.add_stream(audio_codec, rate, layout="mono")
        video_packets = [packet for packet in source.demux() if packet.size]
        for packet, (index, samples) in zip(
            video_packets, enumerate(np.hsplit(noise, len(frames))), strict=True
        ):
            packet.stream = video
            output.mux(packet)
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), layout="mono")
            frame.sample_rate = rate
            frame.pts = index * samples.size
            output.mux(audio.encode(frame))
        output.mux(audio.encode())
    silent_path.unlink()
    return path


def read_packets(path, stream_type):
    """Return the bytes of each "video" or "audio" packet, in decoding order."""
    with av.open(path) as container:
        return [bytes(p) for p in container.demux() if p.size and p.stream.type == stream_type]


def read_audio_bytes(path):
    """A container may split PCM audio into other packets, so they are concatenated."""
    return b"".join(read_packets(path, "audio"))
