from itertools import combinations
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.datasets.dataset import Dataset, LabelledClip
from ctxviolence.learning import groups


def make_clips(*names):
    return [LabelledClip(Path(name), index % 2 == 0) for index, name in enumerate(names)]


def make_grouping(names):
    dataset = Dataset("set", Path(), tuple(make_clips(*names)))
    return groups.group_clips(dataset, [None] * len(names))


def test_segments_of_one_file_form_one_group():
    names = [f"{file}.mp4#t={start},{start + 1}" for file in range(20) for start in range(10)]
    grouping = make_grouping(names)
    assert (grouping.numbers == np.arange(200) // 10).all() and grouping.basis == "files"


def test_basis_distinguishes_single_clips_from_blocks():
    assert make_grouping([f"{n}.mp4" for n in range(10)]).basis == "single clips"
    assert make_grouping([f"{n}.mp4#t=1" for n in range(40)]).basis == "blocks of consecutive clips"


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 20), st.integers(1, 6))))
def test_segments_share_identity_key_only_if_they_overlap(segments):
    names = (f"{file}#t={start},{start + duration}" for file, start, duration in segments)
    keys = groups.compute_identity_keys(make_clips(*names))
    overlaps = [
        (i, j)
        for (i, a), (j, b) in combinations(enumerate(segments), 2)
        if a[0] == b[0] and max(a[1], b[1]) < min(a[1] + a[2], b[1] + b[2])
    ]
    expected = groups.label_components(len(segments), overlaps).tolist()
    assert len(set(keys)) == len(set(expected)) == len(set(zip(keys, expected, strict=True)))


def test_clips_that_overlap_another_dataset_are_shared():
    clips = make_clips("a#t=0,2", "a#t=4,6", "b#t=1,2", "c")
    other_clips = make_clips("a#t=1,4", "b")
    assert groups.find_shared_clips(clips, other_clips).tolist() == [True, False, True, False]


def test_near_duplicate_search_verifies_fewer_pairs_than_clips(monkeypatch):
    calls = []
    monkeypatch.setattr(groups, "_is_same_footage", lambda *_: calls.append(1))
    fingerprints = np.random.default_rng(0).uniform(0, 255, (2000, 20, 144)).astype("<f2")
    groups.find_near_duplicates([array.tobytes() for array in (*fingerprints, fingerprints[0])])
    assert 1 <= len(calls) < 2000
