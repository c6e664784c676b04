"""The demo's fallbacks for networks whose weights cannot be downloaded."""

import pytest

from ctxviolence import DownloadError, Options
from ctxviolence.backbones.table import FALLBACK_BACKBONE
from ctxviolence.pipeline.weight_catalog import select_available_networks
from ctxviolence.tracking.table import FALLBACK_DETECTOR
from ctxviolence.weights.directory import WeightsDirectory

RGB = "rgb_imagenet.pt"
FLOW = "flow_imagenet.pt"
YOLO = "yolo11n.pt"
SIAMRPN = "siamrpn_mobilev2_l234_dwxcorr.pth"
NANO = "nanotrack_head_sim.onnx"


@pytest.fixture
def fail_downloads(monkeypatch):
    """Make these files fail to download, and return the list that records all requests."""

    def patch_downloads(files):
        requested_names = []

        def ensure_file(directory, source):
            requested_names.append(source.name)
            if source.name in files:
                raise DownloadError(f"{source.name} could not be downloaded")

        monkeypatch.setattr(WeightsDirectory, "ensure_file", ensure_file)
        return requested_names

    return patch_downloads


@pytest.mark.parametrize(
    ("failing", "changed"),
    [
        ([], {}),
        ([SIAMRPN], {"backup": "nano"}),
        ([SIAMRPN, NANO], {"backup": "none"}),
        ([FLOW], {"backbone": "i3d-rgb"}),
        ([RGB], {"backbone": "i3d-flow"}),
        ([RGB, FLOW], {"backbone": FALLBACK_BACKBONE}),
        ([YOLO], {"detector": FALLBACK_DETECTOR}),
    ],
)
def test_only_the_unavailable_network_is_replaced(failing, changed, fail_downloads):
    requested_names = fail_downloads(failing)
    messages = []
    assert select_available_networks(Options(), messages.append) == Options(**changed)
    assert len(requested_names) == len(set(requested_names))
    assert {name for name in requested_names if name.startswith("hf:")} <= set(changed.values())
    assert messages == [f"{name} could not be downloaded" for name in failing] + [
        f"For this demo only, using --{option} {value}" for option, value in changed.items()
    ]


def test_network_without_an_available_fallback_is_an_error(fail_downloads):
    fail_downloads([YOLO, FALLBACK_DETECTOR])
    with pytest.raises(DownloadError, match="no detector"):
        select_available_networks(Options(), print)
