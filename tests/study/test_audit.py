"""Each kind of leak is injected into a dataset in which only motion predicts the label."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from ctxviolence import Options, audit, classify, extract
from ctxviolence.pipeline import embedder
from ctxviolence.tracking.tracks import ROW_DTYPE, Tracks
from tests.footage import encode_video, make_scene, make_texture


def write_dataset(directory, transform=lambda frames, violent: frames, clips_per_class=16):
    for violent, class_name in enumerate(("calm", "violent")):
        for index in range(clips_per_class):
            frames = make_scene("violent", 10, [violent, index], fps=25 if violent else 60)
            frames[:, :20] = make_texture([violent, index], 20, 128)
            encode_video(directory / class_name / f"{index}.mp4", transform(frames, violent))
    return directory


def run_audit(tmp_path, *directories):
    return audit(directories, store=tmp_path / "s.db", out=tmp_path, context=False).audits


def test_clean_dataset_has_no_duplicates_or_leaks(tmp_path):
    (result,) = run_audit(tmp_path, write_dataset(tmp_path / "set"))
    assert not result.duplicates and not result.leaks and len(result.probes) == 2
    assert "No exact or near-duplicate" in (tmp_path / "audit.html").read_text()


@pytest.mark.parametrize(
    ("clue", "transform"),
    [
        ("metadata", lambda frames, violent: frames[: 10 - violent]),
        ("still", lambda frames, violent: frames // 2 + 100 * violent),
    ],
)
def test_injected_leak_is_detected(clue, transform, tmp_path):
    assert run_audit(tmp_path, write_dataset(tmp_path / "set", transform))[0].leaks == [clue]


@pytest.mark.parametrize("is_leaking", [False, True])
def test_context_probe_detects_only_background_leak(
    is_leaking, random_weights, tmp_path, monkeypatch
):
    rows = np.array([(frame, 1, (0, 0.25, 1, 1), 1, False) for frame in range(10)], ROW_DTYPE)
    monkeypatch.setattr(
        embedder, "_load_tracker", lambda *_, **__: lambda frames: Tracks(rows, 128, 96)
    )
    monkeypatch.setattr("ctxviolence.pipeline.workers.run_jobs", run_jobs_in_process)

    def add_background_flash(frames, violent):
        if is_leaking:
            frames[3:8, 4:20] = 255 * violent
        return frames

    weights = shutil.copytree(random_weights, tmp_path / "weights")  # avoids the embedder cache
    options = Options(backbone="i3d-rgb", backup="none", weights=weights)
    dataset = write_dataset(tmp_path / "set", add_background_flash, 12)
    (result,) = audit(dataset, options=options, store=tmp_path / "s.db", out=None).audits
    assert result.leaks == (["context"] if is_leaking else [])


def run_jobs_in_process(workers, jobs, *callbacks):
    with ThreadPoolExecutor(1) as pool:
        yield from ((job, pool.submit(workers[0]._function, job)) for job in jobs)


def test_injected_duplicates_are_detected_and_reported(tmp_path, robust):
    root = tmp_path / "set"
    other = tmp_path / "other"
    write_dataset(root / "train", clips_per_class=4)
    long_clip = make_scene("violent", 40, 99)
    encode_video(root / "train/violent/long.mp4", long_clip)
    encode_video(root / "test/violent/trimmed.avi", long_clip[13:33], "mpeg4")
    encode_video(
        other / "violent/resized.mp4",
        [cv2.resize(frame, (200, 150)) for frame in long_clip],
        options={"crf": "33"},
    )
    shutil.copy(root / "train/calm/1.mp4", root / "train/violent/copy.mp4")
    result, _ = run_audit(tmp_path, root, other)
    assert {
        (p.clip, p.other, p.exact, p.opposite_labels, p.across_splits) for p in result.duplicates
    } == {
        ("train/calm/1.mp4", "train/violent/copy.mp4", True, True, False),
        ("test/violent/trimmed.avi", "train/violent/long.mp4", False, False, True),
        ("test/violent/trimmed.avi", "violent/resized.mp4", False, False, False),
        ("train/violent/long.mp4", "violent/resized.mp4", False, False, False),
    }
    extract(root, options=robust, store=tmp_path / "s.db")
    study = classify(
        store=tmp_path / "s.db", out=tmp_path, repeats=1, folds=2, classifiers="logreg"
    )
    assert "duplicated with opposite labels" in (tmp_path / "report.html").read_text()
    assert len(set(study.groupings["set"].numbers)) == 11 - 2


def test_real_duplicates_are_detected_among_clips_of_one_camera(shared, tmp_path):
    originals = {path.stem: path for path in (shared / "data/originals").glob("*VIOLENCE*")}
    copies = [path for path in shared.glob("data/bus-violence/*/*") if path.stem in originals]
    identical = [shared / f"data/hockey/no{n}_xvid.mp4" for n in (13, 14, 123, 136, 401, 402)]
    (tmp_path / "set.csv").write_text(
        "path,label\n" + "".join(f"{p},0\n" for p in [*originals.values(), *copies, *identical])
    )
    pairs = run_audit(tmp_path, tmp_path / "set.csv")[0].duplicates
    assert sum(pair.exact for pair in pairs) == 3
    assert all(pair.clip == pair.other for pair in pairs if not pair.exact)
    assert len(pairs) - 3 == len(copies) > 5
