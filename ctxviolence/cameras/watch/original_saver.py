"""Saving the originals of live incidents. No failure here delays an alert, a clip or a row."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from ctxviolence.cameras.archive.database import ArchiveDatabase
from ctxviolence.cameras.archive.originals import OriginalSettings, get_base_path, put_original
from ctxviolence.cameras.archive.records import Stretch
from ctxviolence.cameras.watch.events import Event
from ctxviolence.cameras.watch.incident_tracker import LiveIncident
from ctxviolence.cameras.watch.write_queue import ArchiveWriter, ReportCallback, WriteQueue
from ctxviolence.support.files import hash_file
from ctxviolence.video.packet_buffer import EncodedSegment, PacketRingBuffer
from ctxviolence.video.remux import RemuxError, remux_packets

_MAX_PENDING_BYTES = 512 * 2**20  # an original's packets are in memory until it is written

# Runs a job on the camera's thread, after the jobs that submit the incident's rows.
JobSubmitter = Callable[[Callable[[], None]], object]


class LiveOriginalSaver:
    def __init__(
        self, settings: OriginalSettings, writer: ArchiveWriter, report: ReportCallback
    ) -> None:
        self.file_writer = WriteQueue(report)
        self._settings = settings
        self._writer = writer
        self._report = report
        self._buffers: WeakSet[PacketRingBuffer] = WeakSet()  # those that may await a tail
        self._first_starts: dict[str, float] = {}  # of each open incident's file, by incident id
        self._pending_sizes: dict[tuple[str, int], int] = {}  # by incident id and file number
        self._lock = threading.Lock()

    def save_start(self, incident: LiveIncident, submit_job: JobSubmitter) -> None:
        """Save the packets so far, in case this process is killed before the incident ends."""
        segment = incident.packet_buffer.get_segment(incident.start - self._settings.lead_seconds)
        self._first_starts[incident.id] = segment.get_start_timestamp()
        submit_job(partial(self._queue_original, incident, segment, 1))

    def save_after_tail(self, incident: LiveIncident, submit_job: JobSubmitter) -> None:
        """Save the whole incident, once its tail has arrived or its connection has ended."""
        first_start = self._first_starts.pop(incident.id)

        def submit_segment(segment: EncodedSegment) -> None:
            # If the buffer has overflowed, the first file has packets that this one lacks.
            number = 1 if segment.get_start_timestamp() <= first_start else 2
            submit_job(partial(self._queue_original, incident, segment, number))

        start = incident.start - self._settings.lead_seconds
        stop = incident.stop + self._settings.tail_seconds
        self._buffers.add(incident.packet_buffer)
        incident.packet_buffer.request_segment(start, stop, submit_segment)

    def stop_waiting(self) -> None:
        """Save each incident that awaits its tail with the packets that have arrived."""
        for buffer in list(self._buffers):
            buffer.close()

    def _queue_original(self, incident: LiveIncident, segment: EncodedSegment, number: int) -> None:
        key = incident.id, number
        size = sum(packet.size for packet in segment.packets)

        def write_and_release() -> None:
            self._write_original(incident, segment, number)
            with self._lock:
                if self._pending_sizes.get(key) == size:  # or else a longer segment is queued
                    del self._pending_sizes[key]

        with self._lock:
            if sum((self._pending_sizes | {key: size}).values()) > _MAX_PENDING_BYTES:
                self._report_loss(incident, "too many originals are waiting to be written")
                return
            self._pending_sizes[key] = size
        self.file_writer.enqueue_write(write_and_release, incident.camera, key)

    def _write_original(self, incident: LiveIncident, segment: EncodedSegment, number: int) -> None:
        # The archive's times are relative to the clip, which is the incident's footage.
        segment = replace(segment, offset_seconds=segment.offset_seconds - incident.clip_start)
        try:
            result = remux_packets(
                lambda: (segment, ()),
                get_base_path(incident.clip, number),
                incident.stop + self._settings.tail_seconds - incident.clip_start,
                keep_audio=self._settings.keep_audio,
            )
        except RemuxError as error:
            self._report_loss(incident, error.cause)
            return
        content_hash = hash_file(result.path)

        def write_row(archive: ArchiveDatabase) -> None:
            if clips := archive.find_footage_by_path(incident.clip):
                interval = Stretch(clips[0], result.start, result.stop)
                put_original(archive, incident.id, interval, result, content_hash)
            else:  # the incident has been deleted
                result.path.unlink(missing_ok=True)

        self._writer.submit_change(write_row, incident.camera)

    def _report_loss(self, incident: LiveIncident, cause: str) -> None:
        detail = f"its original was not saved: {cause}"
        self._report(Event("unsaved", incident.camera, detail=detail, id=incident.id))
