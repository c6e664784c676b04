"""The starter model's recall on degraded copies of fights that it detects.

Run as: python -m experiments.sites.degraded DATA_DIR
Run `experiments.sites.figures` first, in the same directory. ffmpeg must be on the PATH.
"""

import random
import subprocess
import sys
from pathlib import Path

from ctxviolence import Model, load_model, scan
from experiments.sites.data import SITES, assign_cameras, list_development_clips

_FIGHTS_PER_SITE = 8  # of the sites that the model was not trained on
_SCALE_RANGE = "lutyuv=y='{floor}+val*{gain}':u='128+(val-128)*{gain}':v='128+(val-128)*{gain}'"
FILTERS = {
    "5 frames/s": "fps=5",
    "dim": _SCALE_RANGE.format(floor=14, gain=0.15) + ",noise=alls=2:allf=t",
    "hazy": _SCALE_RANGE.format(floor=150, gain=0.25),
    "in portrait": "scale=720:-2,pad=720:1280:0:(oh-ih)/2",
    "under a strobe": "eq=brightness='if(lt(mod(t,0.25),0.125),0.15,-0.3)':eval=frame",
    "320 px wide in 1080p": "scale=320:-2,pad=1920:1080:1250:620:gray",
    "the same on a busy pattern": "[in]scale=320:-2[f];mandelbrot=s=1920x1080:end_scale=3,"
    "trim=end_frame=1,loop=-1:1[b];[b][f]overlay=1250:620:shortest=1",
    "16-bit grey, 2 % of the range": "format=gray16le,lut=y='20000+val*0.02'",
    "2 frames/s": "fps=2",
    "16 levels": _SCALE_RANGE.format(floor=15, gain=0.06),
}


def _scan_videos(
    model: Model, videos: list[Path], thorough: bool = False
) -> tuple[set[Path], set[Path]]:
    """Return the videos with an incident, and those of the rest that were not fully scored."""
    result = scan(model, assign_cameras(videos), thorough=thorough)
    detected = {incident.video for incident in result}
    return detected, {*result.failures, *(video for video, _, _ in result.gaps)} - detected


def _degrade_video(video: Path, filter_name: str, output_directory: Path) -> Path:
    if "16-bit" in filter_name:
        suffix = "mkv"
        codec = ["ffv1"]
    else:
        suffix = "mp4"
        codec = ["libx264", "-preset", "superfast", "-pix_fmt", "yuv420p"]
    output_path = output_directory / filter_name.replace("/", " ") / f"{video.stem}.{suffix}"
    if not output_path.exists():
        output_path.parent.mkdir(parents=True, exist_ok=True)
        command = ["ffmpeg", "-v", "error", "-i", video, "-vf", FILTERS[filter_name]]
        subprocess.run([*command, "-c:v", *codec, output_path], check=True)
    return output_path


def main(data_directory: Path) -> None:
    model = load_model("starter.json")
    fights = []
    for site in SITES[1:]:
        clips = list_development_clips(data_directory, site)
        detected, _ = _scan_videos(model, [clip.path for clip in clips if clip.violent])
        fights += random.Random(0).sample(sorted(detected), _FIGHTS_PER_SITE)
    for filter_name in FILTERS:
        copies = [_degrade_video(video, filter_name, Path("poor").absolute()) for video in fights]
        detected, skipped = _scan_videos(model, copies)
        detected_if_thorough, _ = _scan_videos(model, copies, thorough=True)
        print(
            f"{filter_name}: {len(detected)} of {len(copies)} detected, {len(skipped)} not judged; "
            f"{len(detected_if_thorough)} detected with --thorough",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
