import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import OptionError, OwnTracks, Recipe, Variant, WeightFile
from ctxviolence.masking.fills import Background
from ctxviolence.masking.mask import select_overlapping_boxes, select_visible_rows
from ctxviolence.masking.variant import PAPER_VARIANT, parse_variants
from ctxviolence.pipeline.embedder import make_view
from ctxviolence.store.database import ClipResults
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import Size, wrap_rgb_frames
from tests import footage
from tests.runtime.fake_gpu import FAKE_DEVICE, FakeGpu

CUSTOM_TRACKS = OwnTracks("t")
SEGMENTER = WeightFile("s.pt", "0", None)
SCENE = footage.make_texture(3, 256, 320, 40) // 2
RED = (255, 0, 0)


def make_tracks(*rows):
    """Each row is a frame, an id and a box."""
    return Tracks(np.array([(*row, 1, False) for row in sorted(rows)], ROW_DTYPE), 320, 256)


def make_walking_clip(lefts=(0, 0.3, 0.6)):
    """Return a clip of a red person on a static scene, and their tracks."""
    frames = np.repeat(SCENE[None], len(lefts), axis=0)
    for frame, left in zip(frames, lefts, strict=True):
        frame[64:192, round(left * 320) :][:, :64] = RED
    boxes = [(n, 1, (left, 0.25, left + 0.2, 0.75)) for n, left in enumerate(lefts)]
    return Clip(lambda: wrap_rgb_frames(frames, 25)), make_tracks(*boxes)


def make_variant_view(clip, tracks, background=None, **settings):
    segmenter = SEGMENTER if settings.get("shape") == "outline" else None
    recipe = Recipe("", (), 0.0, CUSTOM_TRACKS, masking=Variant(**settings, segmenter=segmenter))
    left_half = np.tile(np.arange(64) < 32, (len(tracks.rows), 64, 1))
    results = ClipResults(
        tracks={CUSTOM_TRACKS.key: tracks}, outlines={recipe.outline_key: left_half}
    )
    return make_view(clip, recipe, results, {recipe: background} if background else {})


def is_red(frame):
    return (frame == RED).all(axis=2)


@pytest.mark.parametrize("fill", ["black", "mean", "blur", "still"])
def test_fill_replaces_only_the_removed_part(fill):
    clip, tracks = make_walking_clip()
    unmasked = list(clip.iter_rgb_frames())[1]
    people, context = (
        list(make_variant_view(clip, tracks, fill=fill, keep=keep).iter_rgb_frames())[1]
        for keep in ("people", "context")
    )
    is_person = is_red(unmasked)
    assert is_red(people)[is_person].all() and (context == unmasked)[~is_person].all()
    fill_image = np.where(is_person[..., None], context, people).astype(int)
    if fill == "blur":
        assert np.abs(np.diff(fill_image, axis=1)).max() < 12 and fill_image[128, 128, 0] > 200
    else:
        expected = {
            "black": 0,
            "mean": np.mean(list(clip.iter_rgb_frames()), axis=(0, 1, 2)),
            "still": SCENE,
        }
        assert np.abs(fill_image - expected[fill]).mean() < 1


def test_stationary_person_is_inpainted_out_of_background():
    clip, tracks = make_walking_clip((0.4, 0.4))
    image = Background(clip, tracks).get_image(256)
    assert image.max() <= SCENE.max() and (image[:40] == SCENE[:40]).all()
    covering_tracks = make_tracks((0, 1, (0, 0, 1, 1)), (1, 1, (0, 0, 1, 1)))
    assert np.ptp(Background(clip, covering_tracks).get_image(256)) == 0


def test_swapped_background_is_cropped_and_matches_each_pixel_format():
    wide = np.zeros((1, 128, 480, 3), np.uint8)
    wide[:, :, 150:330] = (0, 200, 0)
    background = Background(Clip(lambda: wrap_rgb_frames(wide, 25)), make_tracks())
    view = make_variant_view(*make_walking_clip(), background, fill="swap")
    frame = next(view.iter_rgb_frames())
    masked_frame = next(view.iter_masked_frames())
    assert is_red(frame).sum() == 128 * 64 and (frame[~is_red(frame)] == (0, 200, 0)).all()
    assert masked_frame.to_gray(Size(80, 64))[0, -1] == 117
    assert masked_frame.to_native_rgb()[0, -1].tolist() == [0, 200, 0]
    assert masked_frame.mask(np.zeros((8, 10, 3), np.uint16))[0, -1, 1] == 200 * 257


@pytest.mark.parametrize(
    ("settings", "rows", "columns"),
    [
        ({"pad": 0.25}, (32, 224), (0, 80)),
        ({"shape": "outline"}, (64, 192), (0, 32)),
        ({"shape": "outline", "pad": 0.25}, (32, 224), (0, 48)),
    ],
)
def test_pad_and_outline_set_mask_extent(settings, rows, columns):
    mask = make_variant_view(*make_walking_clip(), **settings).apply_mask(
        0, np.ones((256, 320), np.uint8)
    )
    extents = [np.flatnonzero(mask.any(axis=axis))[[0, -1]] + (0, 1) for axis in (1, 0)]
    assert np.abs(np.subtract(extents, (rows, columns))).max() <= 1


def test_hold_follows_track_and_repeats_nearest_box_beyond_its_ends():
    def make_box(left):
        return (left, 0, left + 0.2, 1)

    walker = [(n, 1, make_box(n / 10)) for n in range(8)]
    tracks = make_tracks(*walker, (5, 2, make_box(0.5)), *((n, 3, make_box(0.8)) for n in range(3)))
    visible = [
        tracks.rows[rows][["frame", "id"]].tolist()
        for rows in select_visible_rows(tracks, 10, 0.9, 2)
    ]
    assert [sorted(rows, key=lambda row: row[1]) for rows in visible] == [
        *[[]] * 3,
        *([(n, 1), (5, 2)] for n in range(3, 8)),
        *[[]] * 2,
    ]


@given(st.integers(0, 999), st.sampled_from([0, 0.3, 0.8]), st.integers(0, 4))
def test_hold_adds_only_frames_within_hold_distance(seed, sigma, hold):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 0.6, (12, 3, 2))
    rows = [
        (n, i, (*c, *c + 0.4))
        for n in range(12)
        for i, c in enumerate(corners[n])
        if random.random() < 0.5
    ]
    tracks = make_tracks(*rows)
    without_hold = [
        rows["box"][select_overlapping_boxes(rows["box"], sigma)] for rows in tracks.by_frame(12)
    ]
    with_hold = select_visible_rows(tracks, 12, sigma, hold)
    for frame, indices in enumerate(with_hold):
        assert {*map(tuple, without_hold[frame])} <= {*map(tuple, tracks.rows["box"][indices])}
        assert bool(len(indices)) == any(
            map(len, without_hold[max(frame - hold, 0) : frame + hold + 1])
        )
        assert len(set(tracks.rows["id"][indices])) == len(indices)


@pytest.mark.parametrize(
    "settings",
    [{"fill": "blur"}, {"fill": "still", "keep": "context"}, {"shape": "outline"}, {"pad": 1}],
)
def test_gpu_frames_match_cpu_frames(settings):
    from ctxviolence.masking.gpu import iter_device_frames
    from ctxviolence.runtime import Runtime

    view = make_variant_view(*make_walking_clip(), **settings)
    with FakeGpu():
        frames = [frame.cpu().numpy() for frame in iter_device_frames(view, Runtime(FAKE_DEVICE))]
    assert np.array_equal(frames, list(view.iter_rgb_frames()))


def test_parse_variants_gives_every_combination_with_distinct_keys():
    variants = parse_variants(" Swap, black,", ["people", "context"], "0,-0.0,0.1", 0.2, "box", 7)
    recipes = [Recipe("", (), 0.0, CUSTOM_TRACKS, masking=variant) for variant in variants]
    assert len({recipe.mask_key for recipe in recipes}) == 8
    assert all(Recipe.from_json(recipe.to_json()) == recipe for recipe in recipes)
    assert parse_variants("black", "people", "0", 0, "box", 7) == [PAPER_VARIANT]
    for invalid in ({"fill": "grey"}, {"fill": ""}, {"pad": 10}, {"hold": "nan"}, {"hold": -1}):
        defaults = {"fill": "black", "keep": "people", "pad": 0, "hold": 0, "shape": "box"}
        with pytest.raises(OptionError, match=next(iter(invalid))):
            parse_variants(**defaults | invalid)


def test_fills_keep_no_reference_to_a_deleted_clip():
    clip, tracks = make_walking_clip()
    for fill in ("mean", "still"):
        next(make_variant_view(clip, tracks, fill=fill).iter_masked_frames())
    clip_reference = weakref.ref(clip)
    del clip
    assert clip_reference() is None
