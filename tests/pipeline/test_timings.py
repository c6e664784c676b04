"""The timing of extraction's stages, from the timer to the report's table."""

from dataclasses import replace

import pytest

from ctxviolence import Options, export, extract, merge
from ctxviolence.pipeline.clip_job import ClipJob
from ctxviolence.pipeline.recipes import make_recipes
from ctxviolence.store.database import ClipResults, StreamOutput, VideoInfo, open_store
from ctxviolence.store.embeddings import read_embeddings
from ctxviolence.store.timings import DECODING_KEY, Timing
from ctxviolence.study.inputs import read_portable_inputs, read_store_inputs
from ctxviolence.study.report.timings import build_timing_section
from ctxviolence.study.report.writer import ReportWriter
from ctxviolence.study.results import StudySettings
from ctxviolence.study.scoring import Study
from ctxviolence.support import timing
from ctxviolence.video.hashing import compute_content_hash
from tests.scenes import FRAME_COUNT, make_custom_options, write_scenes
from tests.stores import MASKED_RECIPE, UNMASKED_RECIPE, add_dataset


def read_inputs(path):
    with open_store(path) as store:
        return read_store_inputs(store, read_embeddings(store))


def test_stage_time_excludes_nested_stages_and_the_consumer(monkeypatch):
    durations = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(durations))

    def generate_frames():
        for frame in range(3):
            durations.append(1)
            yield frame

    with timing.record_timings() as seconds:
        with timing.measure_stage("network", "stream"):
            frames = timing.measure_iterator("decoding", generate_frames(), "clip")
            masked = (durations.append(10) for _ in frames)
            for _ in timing.measure_iterator("masking", masked):
                durations.append(100)
        with timing.measure_stage("masking"):  # it has no key, so it is not recorded
            durations.append(1000)
    assert seconds == {"clip": {"decoding": 3}, "stream": {"masking": 30, "network": 300}}


def test_each_result_is_timed_once_across_shards_merges_and_reruns(tmp_path):
    write_scenes(tmp_path, clips_per_class=2)
    arguments = {"tracks": tmp_path / "tracks", "options": make_custom_options()}
    shards = [tmp_path / f"{index}.db" for index in (1, 2)]
    store = tmp_path / "s.db"
    for path in shards:
        # One person passes σ = 0 in every frame, so `hold` changes nothing and reuses the result.
        shard = f"{path.stem}/2"
        extract(tmp_path / "clips", sigma=0, hold="0,1", store=path, shard=shard, **arguments)
    merge([*shards, *shards], store=store)
    first, second = read_inputs(store).timings.values()
    assert first == second
    assert {step: (item.frame_count, set(item.seconds)) for step, item in first.items()} == {
        "decoding": (4 * FRAME_COUNT, {"decoding"}),
        "0": (4 * FRAME_COUNT, {"decoding", "masking", "network"}),
    }
    extract(tmp_path / "clips", sigma=0, store=store, **arguments)
    export(tmp_path / "e.npz", store=store, portable=True)
    assert list(read_portable_inputs(tmp_path / "e.npz").timings.values()) == [first, second]


def test_table_averages_timed_clips_and_marks_unmeasured_stages(tmp_path, no_figures):
    path = add_dataset(tmp_path / "s.db", "a", 12)

    def build_section():
        inputs = read_inputs(path)
        study = Study(StudySettings(), inputs.embeddings, {}, {})
        return build_timing_section(study, inputs.timings, ReportWriter(tmp_path))

    assert "Not measured" in str(build_section().findings)
    with open_store(path, create=True) as store:
        for content_hash, frame_count in (("a0", 10), ("a1", 30)):
            timings = {
                DECODING_KEY: Timing(frame_count, {"decoding": 0.02}, ("GPU",)),
                UNMASKED_RECIPE.stream_keys[0]: Timing(frame_count, {"network": 0.1}, ("GPU",)),
            }
            store.write_results(content_hash, ClipResults(timings=timings))
        tracking = Timing(40, {"detection": 0.4, "association": 0.2}, ("2-thread CPU",))
        store.write_results("a2", ClipResults(timings={MASKED_RECIPE.tracking.key: tracking}))
    (table,) = build_section().tables
    assert table.header[2:6] == ["detection", "association", "masking", "i3d-rgb network"]
    assert [row[1:] for row in table.rows] == [
        ["1.00", "–", "–", "–", "5.00", "6.00", "40", "GPU"],
        ["1.00", "10.00", "5.00", *["not measured"] * 3, "40", "2-thread CPU and GPU"],
    ]


@pytest.mark.parametrize("backbone", ["i3d-rgb", "i3d-flow"])
def test_single_stream_reuses_the_two_stream_results(backbone, tmp_path, monkeypatch):
    write_scenes(tmp_path, clips_per_class=1)
    for name in ("rgb_imagenet.pt", "flow_imagenet.pt", "yolo11n.pt"):
        (tmp_path / name).write_text(name)  # they cannot be loaded, so no network can run
    options = Options(weights=tmp_path, backup="none", device="cpu")
    recipes = make_recipes(options, [None, 0.5])
    info = VideoInfo(8, 8, 25, FRAME_COUNT, False, None, b"", b"")
    streams = {key: StreamOutput(0, None) for recipe in recipes for key in recipe.stream_keys}
    with open_store(tmp_path / "s.db", create=True) as store:
        for path in tmp_path.glob("clips/*/*.mp4"):
            store.write_results(compute_content_hash(path), ClipResults(info, streams=streams))
    monkeypatch.setattr(ClipJob, "__init__", lambda *_, **__: pytest.fail("a job was created"))
    options = replace(options, backbone=backbone)
    report = extract(tmp_path / "clips", sigma="none,0.5", options=options, store=tmp_path / "s.db")
    assert [row.outcomes for row in report.counts] == [{"empty": 1}] * 4
