"""Saving live incidents to the archive, where each one's clip also serves as its recording."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from PIL import Image

from ctxviolence.cameras.archive.clips import (
    CLIP_PADDING_SECONDS,
    CLIP_QUALITY,
    compute_clip_size,
    draw_evidence,
)
from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.incident_writer import IncidentWriter, compute_peaks
from ctxviolence.cameras.archive.records import Footage, Stretch
from ctxviolence.cameras.model import Model, to_probability
from ctxviolence.cameras.site.config import Site, get_camera, resolve_original_settings
from ctxviolence.cameras.site.links import format_incident_url
from ctxviolence.cameras.watch.events import Event, format_current_time
from ctxviolence.cameras.watch.incident_tracker import Alert, LiveIncident, TrackerUpdate
from ctxviolence.cameras.watch.original_saver import LiveOriginalSaver
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.write_queue import (
    ArchiveWriter,
    ReportCallback,
    SerialExecutor,
    WriteQueue,
)
from ctxviolence.cameras.windows.sampler import Window
from ctxviolence.support.arrays import UInt8Image
from ctxviolence.support.errors import VideoError
from ctxviolence.support.files import atomic_write, hash_file
from ctxviolence.video.clip import FPS, resample_frames
from ctxviolence.video.frames import DecodedFrame
from ctxviolence.video.packet_buffer import EncodedSegment
from ctxviolence.video.writer import write_video

_MAX_PENDING_FILES = 128  # a clip's packets are in memory until it is written


class LiveIncidentSaver:
    def __init__(
        self,
        site: Site,
        model: Model,
        writer: ArchiveWriter,
        outbox: Outbox,
        report: ReportCallback,
    ) -> None:
        self._site = site
        self._model = model
        self._writer = writer
        self._outbox = outbox
        self._report = report
        self._file_writer = WriteQueue(report)  # for clips, and for stills that have failed
        self._original_saver = LiveOriginalSaver(resolve_original_settings(site), writer, report)
        self._suppressed_ids: set[str] = set()  # of open incidents, which get no clip message
        # One thread for each camera, so that its updates stay in order and delay no other camera.
        self._workers = {camera.name: SerialExecutor(report) for camera in site.cameras.values()}

    @property
    def failure(self) -> str | None:
        """The cause for which a file cannot be written, until a retry succeeds."""
        return self._file_writer.failure or self._original_saver.file_writer.failure

    def retry_if_due(self) -> None:
        self._file_writer.retry_if_due()
        self._original_saver.file_writer.retry_if_due()

    def save_update(self, update: TrackerUpdate, window: Window | None = None) -> None:
        """Queue `update` to be written and announced. `window` is needed if it starts an incident.

        Only the clips' packets are collected on the calling thread, before they can be evicted.
        """
        ended, started, alert, _ = update
        if not (incident := ended or started or (alert.incident if alert else None)):
            return
        submit_job = partial(self._workers[incident.camera].submit_job, camera=incident.camera)
        if ended:
            submit_job(
                partial(self._save_end, ended, ended.packet_buffer.get_segment(ended.clip_start))
            )
            self._original_saver.save_after_tail(ended, submit_job)
            ended.packet_buffer.incident_start_seconds = math.inf
        if started:
            assert window is not None
            started.packet_buffer.incident_start_seconds = started.clip_start
            segment = started.packet_buffer.get_segment(started.clip_start)
            frame = window.frames[len(window.frames) * 3 // 4].decoded
            submit_job(partial(self._save_start, started, update, frame, segment))
            self._original_saver.save_start(started, submit_job)
        elif alert:
            submit_job(partial(self._post_alert, alert, None))

    def close(self) -> None:
        self._original_saver.stop_waiting()
        for worker in self._workers.values():
            worker.close()
        self._file_writer.close()
        self._original_saver.file_writer.close()

    def _save_start(
        self,
        incident: LiveIncident,
        update: TrackerUpdate,
        frame: DecodedFrame,
        segment: EncodedSegment,
    ) -> None:
        alert = update.alert
        still_error = self._save_still(incident, frame.remove_mask())
        if not (alert and alert.incident.id == incident.id):
            self._writer.submit_change(partial(self._write_rows, incident, None), incident.camera)
        is_muted = self._outbox.mute_policy.get_mute_cause(incident.camera) is not None
        if update.is_alert_deferred and not is_muted:
            self._outbox.reserve_alert(self._make_alert_event(incident))
        if alert:
            self._post_alert(alert, still_error)
        self._queue_clip(incident, segment)  # in case this process is killed before the end

    def _save_end(self, incident: LiveIncident, segment: EncodedSegment) -> None:
        self._writer.submit_change(partial(self._write_rows, incident, None), incident.camera)
        self._queue_clip(incident, segment)
        if incident.id in self._suppressed_ids:
            self._suppressed_ids.remove(incident.id)
        elif incident.has_alerted:
            self._queue_clip_message(incident)

    def _post_alert(self, alert: Alert, still_error: str | None) -> None:
        incident = alert.incident
        mute_cause = self._outbox.mute_policy.get_mute_cause(incident.camera)
        details = list(filter(None, (mute_cause, still_error)))
        if alert.is_deferred:
            details.append("it began in the cooldown")
        if alert.other_ids:
            details.append(f"other incidents since the last alert: {' '.join(alert.other_ids)}")
        event = self._make_alert_event(incident, "; ".join(details) or None)
        write_rows = partial(self._write_rows, incident, None)
        if mute_cause:
            event = replace(event, event="suppressed")
            self._outbox.cancel_reservation(incident.camera, incident.id)
            if not alert.has_ended:
                self._suppressed_ids.add(incident.id)
                self._writer.submit_change(write_rows, incident.camera)
        elif alert.has_ended:  # its rows are already written or queued
            self._outbox.post_event(event)
            self._queue_clip_message(incident)
        else:
            self._outbox.post_event(event, write_rows)
        for other_id in alert.other_ids:
            self._outbox.cancel_reservation(incident.camera, other_id)
        self._report(event)

    def _make_alert_event(self, incident: LiveIncident, detail: str | None = None) -> Event:
        still_path = incident.clip.with_suffix(".jpg")
        return Event(
            "alert",
            incident.camera,
            format_current_time(self._site.zone),
            probability=round(to_probability(incident.score), 4),
            calibrated=self._model.calibration(incident.camera) is not None,
            snapshot=str(still_path) if still_path.is_file() else None,
            detail=detail,
            id=incident.id,
            clip=str(incident.clip),
            start_time=incident.start_time.isoformat(timespec="milliseconds"),
            url=format_incident_url(self._site, incident.id),
            **(incident.evidence._asdict() if incident.evidence else {}),
        )

    def _save_still(self, incident: LiveIncident, decoded_frame: DecodedFrame) -> str | None:
        """On failure, queue a retry and return the cause: a full disk must not block the alert."""
        pixels = decoded_frame.to_rgb(
            decoded_frame.geometry.compute_scaled_size(min(decoded_frame.geometry.size))
        )
        evidence = incident.evidence
        still = draw_evidence(pixels, evidence) if evidence else Image.fromarray(pixels)
        still.save(jpeg := io.BytesIO(), "jpeg", quality=88)

        def write_still() -> None:
            with atomic_write(incident.clip.with_suffix(".jpg"), private=True) as temporary_path:
                temporary_path.write_bytes(jpeg.getvalue())

        try:
            write_still()
        except OSError as error:
            self._queue_file(write_still, incident, "still")
            return f"the snapshot could not be saved: {error.strerror}"
        return None

    def _queue_clip(self, incident: LiveIncident, segment: EncodedSegment) -> None:
        """Queue the clip so far, replacing a shorter one that is not yet written."""
        self._queue_file(partial(self._write_clip, incident, segment), incident, "clip")

    def _queue_clip_message(self, incident: LiveIncident) -> None:
        def post_message() -> None:
            if incident.clip.is_file():
                self._outbox.post_event(replace(self._make_alert_event(incident), event="clip"))

        self._file_writer.enqueue_write(post_message, incident.camera)

    def _queue_file(self, write: Callable[[], None], incident: LiveIncident, kind: str) -> None:
        if self._file_writer.pending_count < _MAX_PENDING_FILES:
            self._file_writer.enqueue_write(write, incident.camera, (incident.id, kind))
        else:
            detail = f"its {kind} was dropped: {_MAX_PENDING_FILES} writes are already pending"
            self._report(Event("unsaved", incident.camera, detail=detail, id=incident.id))

    def _write_clip(self, incident: LiveIncident, segment: EncodedSegment) -> None:
        frame_count = 0

        def iter_frames() -> Iterator[UInt8Image]:
            nonlocal frame_count
            start = incident.clip_start
            stop = incident.stop + CLIP_PADDING_SECONDS
            for frame in resample_frames(
                segment.decode_frames(incident.geometry, start, stop), origin=start
            ):
                frame_count += 1
                yield frame.to_rgb(compute_clip_size(frame))
            if not frame_count:
                raise VideoError("no frame of it could be decoded", incident.clip)

        try:
            write_video(incident.clip, iter_frames(), crf=CLIP_QUALITY, private=True)
        except VideoError as error:
            if isinstance(error.__cause__, OSError):
                raise
            # A codec error would recur on every retry, and block the later clips.
            self._report(Event("unsaved", incident.camera, detail=str(error), id=incident.id))
            return
        size = incident.clip.stat().st_size
        content_hash = hash_file(incident.clip)
        clip = replace(
            self._make_footage(incident, frame_count / FPS), content=content_hash, size=size
        )
        self._writer.submit_change(partial(self._write_rows, incident, clip), incident.camera)

    def _make_footage(self, incident: LiveIncident, seconds: float) -> Footage:
        threshold = get_camera(self._site, incident.camera).get_score_threshold(self._model)
        return Footage(
            incident.camera,
            incident.clip,
            None,
            thumbnail=incident.thumbnail,
            began=incident.clip_start_time,
            seconds=seconds,
            finished=True,
            peaks=compute_peaks(incident.scored_windows, seconds),
            threshold=to_probability(threshold),
            ignore=get_camera(self._site, incident.camera).ignore,
            calibrated=self._model.calibration(incident.camera) is not None,
        )

    def _write_rows(
        self, incident: LiveIncident, clip: Footage | None, archive: ArchiveDatabase
    ) -> None:
        """Write all of an incident's rows. `clip` describes its clip, once that is written."""
        origin = incident.clip_start
        start = round(incident.start - origin, 3)
        stop = round(incident.stop - origin, 3)
        stored_footage = next(iter(archive.find_footage_by_path(incident.clip)), None)
        footage = clip or stored_footage or self._make_footage(incident, stop)
        windows = (
            replace(
                window, start=round(window.start - origin, 3), stop=round(window.stop - origin, 3)
            )
            for window, _ in incident.windows
            if window.start >= incident.start
        )
        part = Stretch(footage, start, stop, to_probability(incident.score))
        writer = IncidentWriter(archive, self._model.recipe)
        writer.add_live_alarm(incident.id, part, windows, incident.evidence)
        self._writer.is_list_stale = True
