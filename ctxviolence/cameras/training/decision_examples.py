"""Building training examples from review decisions.

An archive supplies stored embeddings, and needs no recording. Other decisions are embedded from
their recordings.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise, product
from logging import WARNING
from pathlib import Path

from ctxviolence.cameras.archive.archive import is_archive, open_archive
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.decisions import find_conflict, find_matching_incident
from ctxviolence.cameras.archive.incident_writer import read_embeddings
from ctxviolence.cameras.archive.records import ArchivedIncident, sum_durations
from ctxviolence.cameras.archive.schema import DEFAULT_ARCHIVE_DIRECTORY
from ctxviolence.cameras.incidents import MERGE_GAP_SECONDS
from ctxviolence.cameras.naming import NamedRecording, NamingOptions, name_recordings
from ctxviolence.cameras.site.config import Site, get_camera
from ctxviolence.cameras.training.decisions import Decision
from ctxviolence.cameras.training.examples import (
    GroupKeys,
    TrainingExample,
    hash_whole_file,
    make_examples,
    make_incident_keys,
    make_recording_keys,
)
from ctxviolence.cameras.windows.embedder import get_window_embedder
from ctxviolence.cameras.windows.sampler import cut_windows
from ctxviolence.datasets.time_columns import measure_duration
from ctxviolence.pipeline.options import Options
from ctxviolence.runtime import create_local_runtime
from ctxviolence.store.database import Store
from ctxviolence.store.recipe import Recipe
from ctxviolence.support.arrays import FloatArray
from ctxviolence.support.errors import DatasetError
from ctxviolence.support.logs import LOGGER, log_once
from ctxviolence.video.formats import MediaFragment
from ctxviolence.video.frames import Polygons, mask_polygons
from ctxviolence.video.reader import SegmentReader, VideoReader
from ctxviolence.weights.directory import WeightsDirectory

_MAX_DECISION_SECONDS = 60  # longer decisions are truncated, so that none dominates training
_MAX_FILE_GAP_SECONDS = 60


def load_archive_examples(
    directories: Sequence[Path],
    decisions_by_file: Mapping[Path, Sequence[Decision]],
    recipe: Recipe,
    options: Options,
    site: Site | None = None,
) -> tuple[list[TrainingExample], list[Decision]]:
    """Return the examples from archives, and the remaining decisions, which need their recordings.

    The archives in `directories` contribute all their decisions. A decision in `decisions_by_file`
    whose recording is missing or overwritten is also looked up in the archive that contains its
    file, and in the default archive.
    """
    remaining = [decision for decisions in decisions_by_file.values() for decision in decisions]
    candidates = list(directories)
    if remaining:
        candidates += [path.parent for path in decisions_by_file]
        candidates.append(Path(DEFAULT_ARCHIVE_DIRECTORY))
    requested = {directory.resolve() for directory in directories}
    examples: list[TrainingExample] = []
    for directory in dict.fromkeys(path.resolve() for path in candidates if is_archive(path)):
        problems: list[str] = []
        with open_archive(directory, NamingOptions().zone, problems) as archive:
            selected = {
                incident.id: (incident, incident.decision == "confirmed")
                for incident in (archive.query_incidents() if directory in requested else ())
                if incident.decision
            }
            remaining = _match_decisions(remaining, archive, selected, problems)
            for problem in dict.fromkeys(problems):
                LOGGER.warning(f"Note: {directory}: {problem}")
            if directory in requested and not selected:
                raise DatasetError(f"{directory} contains no decisions; review its incidents first")
            for incident, violent in selected.values():
                examples += _load_incident_examples(
                    archive, incident, violent, recipe, options, site
                )
    return examples, remaining


def _match_decisions(
    decisions: list[Decision],
    archive: ArchiveDatabase,
    selected: dict[str, tuple[ArchivedIncident, bool]],
    problems: list[str],
) -> list[Decision]:
    """Add to `selected` the incidents that replace their recordings. Return the other decisions.

    A stale decision is reported in `problems`, and the archive's verdict, if any, is used instead.
    """
    remaining = []
    for decision in decisions:
        incident = find_matching_incident(archive, decision)
        if incident and (conflict := find_conflict(archive, incident.id, decision)):
            problems.append(conflict)
            if incident.decision:
                selected.setdefault(incident.id, (incident, incident.decision == "confirmed"))
        elif incident and (incident.id in selected or not _has_recordings(incident)):
            selected[incident.id] = incident, decision.violent
        elif incident:
            remaining.append(_add_camera_settings(decision, incident))
        else:
            remaining.append(decision)
    return remaining


def _add_camera_settings(decision: Decision, incident: ArchivedIncident) -> Decision:
    camera = decision.camera or incident.camera
    return replace(decision, camera=camera, ignored_areas=incident.parts[0].footage.ignore)


def _has_recordings(incident: ArchivedIncident) -> bool:
    return all(part.footage.to_hashed_video().is_intact() for part in incident.parts)


def _load_incident_examples(
    archive: ArchiveDatabase,
    incident: ArchivedIncident,
    violent: bool,
    recipe: Recipe,
    options: Options,
    site: Site | None,
) -> list[TrainingExample]:
    keys = make_incident_keys(incident.id)
    for footage, *_ in incident.parts:
        keys |= make_recording_keys(footage.path, footage.content)
    embeddings = read_embeddings(archive, incident, recipe)
    embeddings = embeddings or list(_embed_incident(archive, incident, recipe, options, site))
    return make_examples(embeddings[:_MAX_DECISION_SECONDS], violent, keys)  # one window a second


def _embed_incident(
    archive: ArchiveDatabase,
    incident: ArchivedIncident,
    recipe: Recipe,
    options: Options,
    site: Site | None,
) -> Iterator[FloatArray]:
    """Embed an incident that was added manually, or scanned with another recipe."""
    first_part = incident.parts[0]
    if _has_recordings(incident):
        segments = [Decision(p.footage.path, p.start, p.stop, True) for p in incident.parts]
    elif clips := archive.get_clips(incident.id):
        clip_path, clip_segments = next(iter(clips.items()))
        offset = _get_clip_offset(clip_segments, first_part.footage.id, first_part.start)
        segments = [Decision(clip_path, offset, offset + sum_durations(incident.parts), True)]
    else:
        raise DatasetError(
            f"incident {incident.id} of {archive.directory} has no clip, and {incident.video} is "
            f"missing or overwritten. Restore it, or run 'ctxviolence archive undo {incident.id}'"
        )
    segments = [_add_camera_settings(segment, incident) for segment in segments]
    options = replace(options, fps=first_part.footage.fps)
    for _, embeddings in _embed_decisions(segments, recipe, options, site):
        yield from embeddings


def _get_clip_offset(
    clip_segments: Sequence[tuple[int, float, float]], footage_id: int, seconds: float
) -> float:
    """Convert `seconds` in the recording `footage_id` to a time in the clip of `clip_segments`."""
    offset = 0.0
    for segment_footage_id, start, stop in clip_segments:
        if segment_footage_id == footage_id:
            return offset + max(0.0, seconds - start)
        offset += stop - start
    return 0.0


def build_decision_examples(
    decisions: Sequence[Decision], recipe: Recipe, options: Options, store: Store, site: Site | None
) -> list[TrainingExample]:
    """Embed `decisions` from their recordings, and return an example for each window."""
    if not decisions:
        return []
    keys = compute_decision_keys(decisions, options.fps, store)
    return [
        example
        for decision, embeddings in _embed_decisions(sorted(keys), recipe, options, site)
        for example in make_examples(embeddings, decision.violent, keys[decision])
    ]


def _embed_decisions(
    decisions: Iterable[Decision], recipe: Recipe, options: Options, site: Site | None
) -> Iterator[tuple[Decision, list[FloatArray]]]:
    """Yield each decision with its window embeddings, masking its camera's ignored areas."""
    weights = WeightsDirectory.from_option(options.weights)
    embedder = get_window_embedder(recipe, weights, create_local_runtime(options))
    for video, video_decisions in groupby(decisions, lambda decision: decision.video):
        reader = SegmentReader(VideoReader(video, fps=options.fps, max_seconds=math.inf))
        for decision in video_decisions:
            stop = min(decision.stop, decision.start + _MAX_DECISION_SECONDS)
            ignored_areas = _get_ignored_areas(decision, site)
            frames = mask_polygons(reader.read_segment(decision.start, stop), ignored_areas)
            windows = list(embedder.embed_all(cut_windows(frames), use_gate=False))
            if not windows:
                raise DatasetError(f"{video} has no frames at {decision.start:g} s")
            yield decision, [window.embedding for window in windows if window.embedding is not None]


def _get_ignored_areas(decision: Decision, site: Site | None) -> Polygons:
    """Return the areas that the archive recorded for `decision`, or else those of `site`."""
    if decision.ignored_areas is not None:
        return decision.ignored_areas
    camera = decision.camera
    if site is None and camera:
        log_once(
            "Some decisions are embedded from their footage. If their cameras have ignored areas, "
            "give the site file with --site",
            WARNING,
        )
    elif site and camera.casefold() not in map(str.casefold, site.cameras):
        log_once(
            f"The site has no camera {camera!r}, so no ignored areas apply to its decisions"
            if camera
            else "Some decisions have no 'camera' value, so no ignored areas apply to them",
            WARNING,
        )
    return get_camera(site, camera).ignore


def compute_decision_keys(
    decisions: Sequence[Decision], fps: float | None, store: Store
) -> dict[Decision, GroupKeys]:
    """Return each decision's group keys. Duplicates, even on a copy of the file, are merged."""
    hashes = {video: hash_whole_file(video, store) for video in {d.video for d in decisions}}
    continuation_keys = defaultdict(set)
    for pair in _find_continuations(decisions, fps):
        for decision in pair:
            continuation_keys[decision].add(("continued", pair))
    first_by_identity: dict[Hashable, Decision] = {}
    keys: dict[Decision, GroupKeys] = defaultdict(frozenset)
    for decision in sorted(decisions):
        video = decision.video
        source = (hashes[video] or video, MediaFragment.from_path(video).suffix)
        identity = (source, decision.start, decision.stop, decision.violent)
        first = first_by_identity.setdefault(identity, decision)
        keys[first] |= make_recording_keys(video, hashes[video])
        keys[first] |= make_incident_keys(decision.incident_id) | continuation_keys[decision]
    return dict(keys)


def _find_continuations(
    decisions: Sequence[Decision], fps: float | None
) -> Iterator[tuple[Decision, Decision]]:
    """Yield the pairs of compatible decisions of which one ends a file and one starts the next.

    A decisions file need not say which recordings are consecutive, so that is inferred from their
    names. A false link only enlarges a held-out group, so uncertain cases are linked.
    """
    by_file = defaultdict(list)
    for decision in decisions:
        file = MediaFragment.from_path(decision.video).source_path
        by_file[file.parent.resolve() / file.name].append(decision)
    for earlier, later in _find_consecutive_files(set(by_file)):
        at_start = [d for d in by_file.get(later.path, []) if d.start <= MERGE_GAP_SECONDS]
        if earlier.path not in by_file or not at_start:
            continue
        duration = measure_duration(by_file[earlier.path][0].video, fps)
        if _can_be_contiguous(earlier, later, duration):
            at_end = [d for d in by_file[earlier.path] if duration - d.stop <= MERGE_GAP_SECONDS]
            yield from (pair for pair in product(at_end, at_start) if _is_compatible(*pair))


def _is_compatible(first: Decision, second: Decision) -> bool:
    return first.violent == second.violent and len({first.camera, second.camera} - {""}) < 2


def _can_be_contiguous(earlier: NamedRecording, later: NamedRecording, duration: float) -> bool:
    """Return True unless the start times rule out that `later` continues `earlier`."""
    if not (earlier.start_time and later.start_time) or earlier.start_time == later.start_time:
        return True
    gap_seconds = (later.start_time - earlier.start_time).total_seconds() - duration
    # The recorder's time zone is unknown here, and a daylight saving change shifts names by 1 h.
    can_be_clock_change = later.start_time.weekday() == 6 and later.start_time.hour < 5
    shifts = (0, 3600, -3600) if can_be_clock_change else (0,)
    return any(abs(gap_seconds - shift) <= _MAX_FILE_GAP_SECONDS for shift in shifts)


def _find_consecutive_files(files: set[Path]) -> Iterator[tuple[NamedRecording, NamedRecording]]:
    """Yield each camera's pairs of consecutive recordings, among `files` and their siblings."""
    paths = set(files)
    for directory, suffix in {(file.parent, file.suffix) for file in files}:
        with suppress(OSError):  # reading the video reports the error
            paths |= {path for path in directory.iterdir() if path.suffix == suffix}
    sources = [(None, path, [path]) for path in paths]
    recordings = name_recordings(sources, NamingOptions(timezone="UTC")).recordings
    for earlier, later in pairwise(recordings):
        if earlier.camera.casefold() == later.camera.casefold():
            yield earlier, later
