"""The effect of a stage's version, or of a weight file's `published` flag, on stored results."""

import shutil
from dataclasses import replace

import pytest

from ctxviolence import ModelError, load_model, merge
from ctxviolence.backbones.settings import Stream
from ctxviolence.store.database import open_store
from ctxviolence.store.embeddings import read_dataset_embeddings, read_embeddings
from ctxviolence.store.recipe import Recipe
from ctxviolence.store.recordings import StoredWindows
from ctxviolence.support.versions import STAGE_VERSIONS
from tests.store.test_frozen import FROZEN_DIRECTORY
from tests.stores import MASKED_RECIPE, WEIGHT_FILE

STREAMS = (Stream("i3d-rgb", WEIGHT_FILE), Stream("i3d-flow", WEIGHT_FILE, "tvl1"))
TWO_STREAM_RECIPE = replace(MASKED_RECIPE, streams=STREAMS)


def set_stage_version(recipe, stage, version=99):
    """Return the recipe that a release with this version of one stage would make."""
    versions = STAGE_VERSIONS | {stage: version}
    streams = (
        replace(s, version=versions["backbone"], flow_version=versions["flow"])
        for s in recipe.streams
    )
    tracking = recipe.tracking and replace(
        recipe.tracking, version=versions["tracking"], frames_version=versions["frames"]
    )
    return Recipe(
        recipe.backbone,
        tuple(streams),
        recipe.sigma,
        tracking,
        versions["frames"],
        versions["mask"],
    )


@pytest.mark.parametrize(
    ("stage", "changed"),
    [
        ("frames", {"tracks", "masked rgb", "masked flow", "rgb", "flow"}),
        ("tracking", {"tracks", "masked rgb", "masked flow"}),
        ("mask", {"masked rgb", "masked flow"}),
        ("flow", {"masked flow", "flow"}),
        ("backbone", {"masked rgb", "masked flow", "rgb", "flow"}),
    ],
)
def test_stage_version_changes_only_the_dependent_keys(stage, changed):
    def get_keys(masked, unmasked):
        names = ("tracks", "masked rgb", "masked flow", "rgb", "flow")
        return set(
            zip(
                names,
                (masked.tracking.key, *masked.stream_keys, *unmasked.stream_keys),
                strict=True,
            )
        )

    recipes = TWO_STREAM_RECIPE, replace(TWO_STREAM_RECIPE, sigma=None, tracking=None)
    new_keys = get_keys(*(set_stage_version(recipe, stage) for recipe in recipes))
    assert {name for name, _ in new_keys - get_keys(*recipes)} == changed


@pytest.mark.parametrize("stage", STAGE_VERSIONS)
@pytest.mark.parametrize(("version", "advice"), [(0, "train it again"), (99, "upgrade")])
def test_model_of_another_stage_version_is_rejected(stage, version, advice, tmp_path):
    model = replace(
        load_model(FROZEN_DIRECTORY / "model-1.json"),
        recipe=set_stage_version(TWO_STREAM_RECIPE, stage, version),
    )
    model.save(tmp_path / "model.json")
    for source in (model, tmp_path / "model.json"):
        with pytest.raises(ModelError, match=f"{stage} stage.*{advice}"):
            load_model(source)


def set_published_flag(recipe, flag):
    streams = tuple(replace(s, weights=replace(s.weights, published=flag)) for s in recipe.streams)
    tracking = recipe.tracking and replace(
        recipe.tracking, detector_weights=replace(recipe.tracking.detector_weights, published=flag)
    )
    return replace(recipe, streams=streams, tracking=tracking)


@pytest.mark.parametrize("flag", [True, False, None])
@pytest.mark.parametrize("name", ["store-1.sqlite", "store-2.sqlite"])
def test_stored_results_are_found_with_any_published_flag(name, flag, tmp_path):
    with open_store(shutil.copy(FROZEN_DIRECTORY / name, tmp_path), create=True) as store:
        unmasked, masked = read_embeddings(store)
        recipes = [set_published_flag(stored.recipe, flag) for stored in (unmasked, masked)]
        store.write_dataset(unmasked.dataset, recipes)
        assert len(read_embeddings(store)) == 2
        for recipe, stored in zip(recipes, (unmasked, masked), strict=True):
            assert (recipe.key, recipe.name) == (stored.recipe.key, stored.name)
            assert (
                read_dataset_embeddings(store, stored.dataset, recipe).vectors == stored.vectors
            ).all()
        assert store.read_tracks("a8", recipes[1].tracking)
        assert StoredWindows(store, "a8", recipes[0]).read_info().seconds == 3


def test_reading_or_merging_a_format_1_store_does_not_modify_it(tmp_path):
    old_path = shutil.copy(FROZEN_DIRECTORY / "store-1.sqlite", tmp_path)
    assert merge([old_path], store=tmp_path / "new.db").lacking == {}
    with open_store(old_path) as old_store, open_store(tmp_path / "new.db") as new_store:
        for original, merged in zip(
            read_embeddings(old_store), read_embeddings(new_store), strict=True
        ):
            assert len(original.rows) == 16 and (original.vectors == merged.vectors).all()
    assert (tmp_path / "store-1.sqlite").read_bytes() == (
        FROZEN_DIRECTORY / "store-1.sqlite"
    ).read_bytes()
