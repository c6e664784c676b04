import cv2
import numpy as np
import pytest

from ctxviolence.runtime import Runtime
from ctxviolence.support.files import hash_file
from ctxviolence.tracking import siamese
from ctxviolence.tracking.boxes import box_iou, to_ltwh
from ctxviolence.tracking.siamese import NanoTrack, SiamRPN
from ctxviolence.tracking.table import BACKUP_SOURCES
from ctxviolence.video.reader import VideoReader


@pytest.mark.parametrize("variant", ["siamrpn", "siamrpn-r50"])
def test_siamrpn_matches_pysot(variant, shared, real_weights):
    path = real_weights / BACKUP_SOURCES[variant][0].name
    inputs = np.load(shared / "reference/siamrpn/input.npz")
    expected = np.load(shared / f"reference/siamrpn/{path.stem}.expected.npz")
    model = SiamRPN(variant, path, hash_file(path), Runtime(float32=True))
    exemplar, search = (
        expected[key].transpose(0, 2, 3, 1)[..., ::-1] for key in ("exemplar", "search")
    )
    for output, key in zip(
        model.search_network(model.compute_templates(exemplar), search), ("cls", "loc"), strict=True
    ):
        assert np.abs(output - expected[key]).max() < 1e-3
    frames = np.ascontiguousarray(inputs["frames_bgr"][..., ::-1])
    targets = [
        siamese.create_target(model, frames[0], np.r_[b[:2], b[:2] + b[2:]])
        for b in inputs["first_boxes_xywh"]
    ]
    for step, frame in enumerate(frames[1:]):
        siamese.update_targets(model, frame, targets)
        assert (
            np.abs([to_ltwh(t.box) for t in targets] - expected["boxes_xywh"][:, step]).max() < 0.05
        )
        assert np.abs([t.score for t in targets] - expected["scores"][:, step]).max() < 1e-3


def test_nanotrack_matches_opencv(shared, real_weights):
    paths = [real_weights / source.name for source in BACKUP_SOURCES["nano"]]
    video = VideoReader(shared / "data/mot15/TUD-Campus/video.mp4")
    frames = [frame.to_rgb(frame.geometry.size) for frame in video.read_frames()][:12]
    settings = cv2.TrackerNano_Params()
    settings.backbone, settings.neckhead = map(str, paths)
    reference = cv2.TrackerNano_create(settings)
    model = NanoTrack(*paths, Runtime())
    reference.init(frames[0][..., ::-1].copy(), (399, 182, 121, 229))
    target = siamese.create_target(model, frames[0], np.array([399.0, 182, 520, 411]))
    for frame in frames[1:]:
        left, top, width, height = reference.update(frame[..., ::-1].copy())[1]
        siamese.update_targets(model, frame, [target])
        assert box_iou(target.box[None], np.array([[left, top, left + width, top + height]])) > 0.7
    assert target.box[0] > 450


@pytest.mark.parametrize("centre", [(-50, -50), (0, 0), (10, 10), (19, 5), (90, 90)])
def test_crop_is_padded_outside_the_frame(centre):
    frame = np.arange(1200).reshape(20, 20, 3).astype(np.uint8)
    padded = np.pad(frame, ((100, 100), (100, 100), (0, 0)), constant_values=7)
    left, top = np.array(centre) + 85
    crop = siamese.crop_square(frame, np.array(centre), 30, 30, np.full(3, 7))
    assert (crop == padded[top : top + 30, left : left + 30]).all()
