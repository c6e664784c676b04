"""`watch` keeps each incident's original packets, and never sends them."""

import errno

import pytest

from ctxviolence import Archive, Camera, Target
from ctxviolence.video.remux import RemuxError
from tests.cameras.segments import make_fight_frames
from tests.conftest import send_response
from tests.packets import SAMPLE_RATE, read_audio_bytes, read_packets, write_video_with_audio


def make_camera(serve, *paths):
    """Return a camera that sends one of `paths` on each connection, and then returns 404."""
    bodies = [path.read_bytes() for path in reversed(paths)]
    url = serve(
        lambda h: send_response(h, bodies.pop()) if bodies else send_response(h, status=404)
    )
    return Camera("door", url)


def test_original_has_lead_tail_and_sound_and_is_not_sent(live, serve, hook, tmp_path, monkeypatch):
    monkeypatch.setattr("ctxviolence.video.packet_buffer._BUFFER_SECONDS", 4)
    source = write_video_with_audio(tmp_path / "a.flv", make_fight_frames(10, 3, 10))
    target = hook()
    events = live.run(
        make_camera(serve, source),
        notify=(Target("1", target.address.replace("http", "json"), attach=("picture", "clip")),),
        lead_seconds=7.5,
        tail_seconds=7,
        until=lambda: target.accepted[1:],
    )
    archive = Archive(live.site.archive)
    (incident,) = archive.incidents()
    (original,) = incident.originals
    assert (original.start - incident.start_seconds, original.stop - incident.end_seconds) == (
        -8,
        7,
    )
    assert read_packets(original.path, "video") == read_packets(source, "video")[50:500]
    audio = read_audio_bytes(original.path)
    assert read_audio_bytes(source).index(audio) / SAMPLE_RATE == pytest.approx(2, abs=0.15)
    assert len(audio) / SAMPLE_RATE == pytest.approx(18, abs=0.15)
    names = [file["filename"] for post in target.accepted for file in post["attachments"]]
    assert len(names) == 2 and original.path.name not in f"{names} {events}"
    archive.delete(incident.id)
    assert not list(archive.folder.glob("clips/*"))


def test_each_connection_of_an_incident_has_its_original(live, serve, tmp_path):
    frames = make_fight_frames(0, 6, 0)
    sources = [
        write_video_with_audio(tmp_path / name, half)
        for name, half in (("a.flv", frames[:75]), ("b.flv", frames[75:]))
    ]

    def list_originals():
        return [
            o for incident in Archive(live.site.archive).incidents() for o in incident.originals
        ]

    live.run(
        make_camera(serve, *sources), until=lambda: sum(o.stop for o in list_originals()) > 5.9
    )
    expected = sorted(read_packets(source, "video") for source in sources)
    assert sorted(read_packets(o.path, "video") for o in list_originals()) == expected


@pytest.mark.parametrize("error", [RemuxError("bad codec"), OSError(errno.ENOSPC, "disk full")])
def test_failed_original_loses_neither_incident_nor_clip(error, live, monkeypatch):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("ctxviolence.cameras.watch.original_saver.remux_packets", raise_error)
    events = live.run(live.make_camera(make_fight_frames(0, 3, 0)))
    (incident,) = Archive(live.site.archive).incidents()
    assert incident.parts[0].footage.seconds == 3 and incident.clips and not incident.originals
    assert live.filter_events(events, "alert") and live.filter_events(events, "unsaved")
