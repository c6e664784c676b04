"""The table of person detectors and segmenters, and the weight files of the backup trackers.

To add a detector or a segmenter, write its loader and add a row here.
"""

import re
from dataclasses import dataclass, replace

from ctxviolence.support.choices import ANY_HUB_MODEL, HUB_PREFIX, BackupTracker
from ctxviolence.support.downloads import DRIVE_URL_PREFIX
from ctxviolence.weights.source import GITHUB_RAW_URL, WeightSource

FALLBACK_DETECTOR = "hf:facebook/detr-resnet-50"  # if YOLO cannot be downloaded

_YOLO11_URL = (
    "https://huggingface.co/Ultralytics/YOLO11/resolve/8b8ac7d1fae7468f85dbf89670dd66f41f485aab"
)
_YOLO_RELEASE_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
_NANOTRACK_URL = (
    f"{GITHUB_RAW_URL}/HonglinChu/SiamTrackers/248663fde6bf7c40190cf10ee396d5662919ecd3"
    "/NanoTrack/models/nanotrackv2"
)


@dataclass(frozen=True)
class DetectorModel:
    """`loader` is `module:function`, so that the command line can read this table without torch.

    It is called with the path of the weights, their SHA-256 and the `Runtime`, and returns a
    `detector.CandidateFunction` or, for a segmenter, a `segmenter.SegmentFunction`.
    """

    name: str
    weights: WeightSource
    loader: str


_YOLO11N = DetectorModel(
    name="yolo11n",
    weights=WeightSource(
        "yolo11n.pt",
        f"{_YOLO11_URL}/yolo11n.pt",
        "AGPL-3.0",
        sha256="0ebbc80d4a7680d14987a577cd21342b65ecfd94632bd9a8da63ae6417644ee1",
        alternative=f"--detector {FALLBACK_DETECTOR}",
    ),
    loader="ctxviolence.tracking.detector:load_yolo_detector",
)
_ROWS = (
    _YOLO11N,
    DetectorModel(
        name=ANY_HUB_MODEL,
        weights=WeightSource(ANY_HUB_MODEL),
        loader="ctxviolence.tracking.hub_detector:load_hub_detector",
    ),
)
DETECTORS = {detector.name: detector for detector in _ROWS}

# Segmenters find the outline of the person in a box. Each row represents a family of weights.
DEFAULT_SEGMENTER = "hf:facebook/sam-vit-base"
_SAM = DetectorModel(
    ANY_HUB_MODEL, WeightSource(ANY_HUB_MODEL), "ctxviolence.tracking.segmenter:load_sam_segmenter"
)
_YOLO_SEG = replace(_YOLO11N, loader="ctxviolence.tracking.segmenter:load_yolo_segmenter")


def get_segmenter(name: str) -> DetectorModel:
    """Return a Segment Anything model from Hugging Face, or YOLO weights such as yolo11n-seg."""
    if name.startswith(HUB_PREFIX):
        return replace(_SAM, name=name, weights=WeightSource(name))
    name = name.removesuffix(".pt")
    return replace(_YOLO_SEG, name=name, weights=get_yolo_source(f"{name}.pt"))


def get_detector(name: str) -> DetectorModel:
    """A name without a row is a YOLO checkpoint, `NAME.pt`: Ultralytics' or a custom one."""
    if name.startswith(HUB_PREFIX):
        return replace(DETECTORS[ANY_HUB_MODEL], name=name, weights=WeightSource(name))
    if name in DETECTORS:
        return DETECTORS[name]
    return replace(_YOLO11N, name=name, weights=get_yolo_source(f"{name}.pt"))


def get_yolo_source(file_name: str) -> WeightSource:
    """Return where Ultralytics publishes a file such as yolo11s.pt. Others have no URL."""
    if not re.fullmatch(r"yolo[\w-]+\.pt", file_name):
        return WeightSource(file_name)
    return replace(
        _YOLO11N.weights, name=file_name, url=f"{_YOLO_RELEASE_URL}/{file_name}", sha256=None
    )


def _make_pysot_source(file_name: str, drive_id: str) -> WeightSource:
    url = DRIVE_URL_PREFIX + drive_id
    return WeightSource(
        file_name, url, "CC BY-SA 3.0", alternative="--backup nano", drive_file_name="model.pth"
    )


def _make_nanotrack_source(file_name: str, sha256: str) -> WeightSource:
    return WeightSource(
        file_name,
        f"{_NANOTRACK_URL}/{file_name}",
        "Apache-2.0",
        sha256,
        alternative="--backup none",
    )


BACKUP_SOURCES: dict[BackupTracker, tuple[WeightSource, ...]] = {
    "siamrpn": (
        _make_pysot_source(
            "siamrpn_mobilev2_l234_dwxcorr.pth", "1JB94pZTvB1ZByU-qSJn4ZAIfjLWE5EBJ"
        ),
    ),
    "siamrpn-r50": (
        _make_pysot_source("siamrpn_r50_l234_dwxcorr.pth", "1Q4-1563iPwV6wSf_lBHDj5CPFiGSlEPG"),
    ),
    "nano": (
        _make_nanotrack_source(
            "nanotrack_backbone_sim.onnx",
            "530bdd0cd00f19afab79a863e71ba71e3312395a5dc9151af675082bdaaa2fc4",
        ),
        _make_nanotrack_source(
            "nanotrack_head_sim.onnx",
            "0d8c0637be849f092cc7236cae02e55c8b9455ebe37ba50601d6115db4247cd9",
        ),
    ),
    "none": (),
}
