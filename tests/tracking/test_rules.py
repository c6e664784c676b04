"""Each rule of the tracker, on scripted detections."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxviolence.masking.mask import select_visible_rows
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks, count_duplicate_boxes, resample_to_source
from tests.tracking.scripted import SETTINGS, StationaryBackup, make_crowd_script, track_scripted

PERSON = (100, 100, 160, 220)
OPPONENT = (125, 110, 185, 230)


def compute_visible_fraction(tracks, frame_count):
    return np.mean([len(indices) > 0 for indices in select_visible_rows(tracks, frame_count, 0.5)])


def get_walker_box(seconds):
    left = 20 + 60 * seconds
    return (left, 100, left + 40, 200)


@pytest.mark.parametrize("fps", [5, 10, 25, 60])
def test_identity_survives_an_occlusion_of_one_second_at_any_frame_rate(fps):
    def script(index):
        return [] if 2 <= index / fps < 3 else [(*get_walker_box(index / fps), 0.8)]

    tracks = track_scripted(script, 5 * fps, fps=fps)
    assert set(tracks.rows["id"]) == {1}
    assert tracks.rows["backup"].sum() / fps == pytest.approx(1, abs=0.08)
    expected = [get_walker_box(index / fps) for index in range(5 * fps)]
    assert np.abs(tracks.pixel_boxes - expected).max() < 5  # the last detection is held for 0.08 s


@pytest.mark.parametrize(
    ("detected_indices", "frame_count", "expected_indices"),
    [(range(16), 16, range(16)), ([0], 1, [0]), ([4, 5], 16, []), ([], 1, [])],
)
def test_a_track_counts_from_its_first_frame_and_needs_two_detections(
    detected_indices, frame_count, expected_indices
):
    tracks = track_scripted(
        lambda i: [(*PERSON, 0.9)] if i in detected_indices else [], frame_count
    )
    assert tracks.rows["frame"].tolist() == list(expected_indices)


def test_weak_detections_continue_a_track_but_start_none():
    rows = track_scripted(lambda i: [(*PERSON, 0.9 if 10 <= i < 30 else 0.2)], 40).rows
    assert rows["frame"].tolist() == list(range(10, 40)) and not rows["backup"].any()


@pytest.mark.parametrize(("min_confidence", "track_count"), [(0.3, 0), (0.15, 1)])
def test_min_confidence_is_the_threshold_for_starting_a_track(min_confidence, track_count):
    changed = replace(SETTINGS, min_confidence=min_confidence)
    rows = track_scripted(lambda _: [(*PERSON, 0.2)], 10, settings=changed).rows
    assert len(set(rows["id"])) == track_count


@pytest.mark.parametrize(
    ("second_box", "track_count"),
    [
        ((100, 100, 160, 160), 1),  # the upper body
        ((91, 100, 151, 160), 1),  # 85 % inside
        ((60, 90, 200, 230), 1),  # around the person
        (OPPONENT, 2),
    ],
)
def test_only_a_second_person_passes_sigma(second_box, track_count):
    tracks = track_scripted(lambda _: [(*PERSON, 0.8), (*second_box, 0.4)], 20)
    assert len(set(tracks.rows["id"])) == track_count
    assert compute_visible_fraction(tracks, 20) == track_count - 1


def test_a_confident_box_inside_another_is_a_second_person():
    tracks = track_scripted(lambda _: [(*PERSON, 0.8), (105, 100, 130, 170, 0.6)], 20)
    assert compute_visible_fraction(tracks, 20) == 1


def test_interpolated_box_is_dropped_when_it_overlaps_a_detection():
    def script(index):
        has_both = index < 10 or index >= 30
        return [(*PERSON, 0.9), *([(120, 100, 180, 220, 0.8)] if has_both else [])]

    rows = track_scripted(script, 40).rows
    assert rows["frame"][rows["id"] == 2].tolist() == [*range(10), *range(30, 40)]


def test_a_person_who_passes_behind_another_is_not_a_duplicate():
    def script(index):
        return [((160, 80, 240, 260, 0.9)), (*get_walker_box(index / 25), 0.8)]

    tracks = track_scripted(script, 125)
    assert np.bincount(tracks.rows["id"]).tolist() == [0, 125, 125]


@pytest.mark.parametrize(
    ("height", "confidence", "extra_track_count"), [(20, 0.4, 0), (120, 0.4, 1)]
)
def test_a_small_track_needs_more_confidence(height, confidence, extra_track_count):
    bystander = (300, 50, 300 + height / 3, 50 + height, confidence)
    tracks = track_scripted(lambda _: [(*PERSON, 0.9), bystander], 20)
    assert len(set(tracks.rows["id"])) == 1 + extra_track_count


def test_backup_preserves_identity_across_appearance_change():
    def script(index):
        return [] if 8 <= index < 14 else [(20 + index, 20, 60 + index, 100, 0.9)]

    def get_feature(index):
        return [1.0, 0] if index < 10 else [0, 1.0]

    assert set(track_scripted(script, 24, get_feature=get_feature).rows["id"]) == {1, 2}
    tracks = track_scripted(script, 24, get_feature=get_feature, backup=StationaryBackup())
    assert set(tracks.rows["id"]) == {1} and tracks.backup_steps == 3
    assert tracks.rows["frame"][tracks.rows["backup"]].tolist() == list(range(8, 14))


def test_backup_boxes_after_last_detection_are_dropped():
    tracks = track_scripted(
        lambda i: [(*PERSON, 0.9)] if i < 8 else [], 60, backup=StationaryBackup()
    )
    assert tracks.rows["frame"].tolist() == list(range(8)) and tracks.backup_steps == 3


def test_tracks_do_not_depend_on_pixel_motion():
    static, moving = (
        track_scripted(make_crowd_script(2), 30, noise=noise) for noise in (False, True)
    )
    assert len(static.rows) and static.rows.tobytes() == moving.rows.tobytes()


@settings(max_examples=20)
@given(
    st.integers(0, 999), st.integers(1, 30), st.sampled_from([0.5, 2, 7, 25, 120]), st.booleans()
)
def test_any_clip_gives_one_box_per_person_and_frame(seed, frame_count, fps, has_backup):
    backup = StationaryBackup() if has_backup else None
    rows = track_scripted(make_crowd_script(seed), frame_count, fps=fps, backup=backup).rows
    pairs = rows[["frame", "id"]].tolist()
    assert pairs == sorted(set(pairs)) and set(rows["frame"]) <= set(range(frame_count))
    assert ((rows["box"] >= 0) & (rows["box"] <= 1)).all() and (rows["score"] > 0).all()
    assert (rows["box"][:, 2:] > rows["box"][:, :2]).all()


def test_skipped_frames_are_interpolated_and_undecoded_ones_get_no_box():
    rows = [
        (0, 1, (0, 0, 0.1, 1), 1, 0),
        (0, 2, (0.5, 0, 1, 1), 1, 0),
        (1, 1, (0.4, 0, 0.5, 1), 1, 0),
    ]
    tracks = Tracks(np.array(rows, ROW_DTYPE), 10, 10)
    result = resample_to_source(tracks, np.array([3, 7]), np.array([3, 4, 7, 8]))
    assert result.rows[["frame", "id"]].tolist() == [(0, 1), (0, 2), (1, 1), (1, 2), (4, 1), (5, 1)]
    assert result.pixel_boxes[:, 0] == pytest.approx([0, 5, 1, 5, 4, 4])


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3, *[st.integers(1, 4)] * 2), unique=True))
def test_duplicate_count_equals_a_pairwise_count(values):
    boxes = [(frame, (x, y, x + width, y + height)) for frame, x, y, width, height in values]
    rows = np.array([(frame, 1, np.divide(box, 8), 1, False) for frame, box in boxes], ROW_DTYPE)

    def is_inside(inner, outer):  # on this grid, 90 % inside is fully inside
        return inner != outer and min(*np.subtract(inner, outer) * (1, 1, -1, -1)) >= 0

    expected = sum(
        any(frame == other_frame and is_inside(box, other) for other_frame, other in boxes)
        for frame, box in boxes
    )
    assert count_duplicate_boxes(Tracks(rows, 8, 8)) == expected
