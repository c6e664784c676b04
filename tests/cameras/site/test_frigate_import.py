"""Importing Frigate's configuration as a site file."""

import json
import logging
import stat
import string
import traceback
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer import Typer
from typer.testing import CliRunner

from ctxviolence.cameras.naming import NamingOptions
from ctxviolence.cameras.site import load_site
from ctxviolence.cameras.site.frigate_import import import_frigate
from ctxviolence.cameras.site.recordings import list_camera_recordings
from ctxviolence.cli.frigate import import_frigate_config
from ctxviolence.support.errors import OptionError

CONFIG = """\
mqtt: {host: broker.example, password: hunter2}
ui: {timezone: Europe/Rome}
record: {enabled: true}
go2rtc:
  rtsp: {username: viewer, password: "{FRIGATE_RESTREAM_PASSWORD}"}
motion:
  mask:
    clock: {coordinates: "0,0,0.3,0,0.3,0.1,0,0.1"}
cameras:
  door: &door
    ffmpeg:
      inputs:
        - {path: "rtsp://admin:hunter2@192.0.2.7/sub", roles: [detect]}
        - {path: "rtsp://admin:hunter2@192.0.2.7/main", roles: [record, audio]}
    zones:
      porch: {coordinates: "0,0,1,1,0,1"}
  yard:
    <<: *door
    record: {enabled: false}
    ffmpeg:
      inputs:
        - path: rtsp://127.0.0.1:8554/yard?video
          input_args: preset-rtsp-restream
  attic:
    <<: *door
    enabled: False
"""
LEFT_MASK = "0,0,0.25,0,0.25,0.5"
RIGHT_MASK = "1,0,1,0.5,0.75,0"
LEFT_POLYGON = ((0, 0), (0.25, 0), (0.25, 0.5))
RIGHT_POLYGON = ((1, 0), (1, 0.5), (0.75, 0))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.yml").write_text(CONFIG)


def import_camera(camera=None, root=None, *, url="rtsp://192.0.2.7/main", **options):
    """Import a configuration with one camera, and return that camera and the notes."""
    camera = {"ffmpeg": {"inputs": [{"path": url}]}} | (camera or {})
    Path("config.yml").write_text(json.dumps({"cameras": {"door": camera}} | (root or {})))
    result = import_frigate("config.yml", overwrite=True, **options)
    return result.site.cameras["door"], "\n".join(result.notes)


def get_credentials(camera):
    parts = urlsplit(camera.get_stream_config().url)
    return unquote(parts.username), unquote(parts.password)


def test_site_has_enabled_cameras_with_inherited_settings(monkeypatch):
    monkeypatch.setenv("FRIGATE_RESTREAM_PASSWORD", "a/b@c")
    result = import_frigate("config.yml", host="nvr.example")
    assert result.site == load_site("site.toml")
    door, yard = result.site.cameras.values()
    assert result.site.timezone == "Europe/Rome"
    assert door.get_stream_config().url == "rtsp://admin:hunter2@192.0.2.7/main"
    assert yard.get_stream_config().url == "rtsp://viewer:a%2Fb%40c@nvr.example:8554/yard?video"
    assert door.ignore == yard.ignore == (((0, 0), (0.3, 0), (0.3, 0.1), (0, 0.1)),)
    assert door.recordings.is_relative_to("/media/frigate/recordings")
    assert yard.recordings is None
    assert "a/b@c" not in result.path.read_text()
    assert {
        "attic: not imported, because it is disabled in Frigate",
        "door, yard: these settings are not imported: zones",
        "these settings are not imported: mqtt",
        "yard: set the environment variable FRIGATE_RESTREAM_PASSWORD to Frigate's value",
    } <= set(result.notes)


def test_command_keeps_passwords_private(caplog):
    app = Typer()
    app.command()(import_frigate_config)
    with caplog.at_level(logging.WARNING):
        result = CliRunner().invoke(app, ["config.yml", "--role", "detect"])
    assert "Wrote site.toml" in result.stdout and "attic" in caplog.text
    assert "hunter2" not in result.output + caplog.text
    assert load_site("site.toml").cameras["door"].stream == "rtsp://192.0.2.7/sub"
    assert stat.S_IMODE(Path("site.toml").stat().st_mode) == 0o600


def test_existing_file_is_replaced_only_with_overwrite():
    Path("site.toml").write_text("original")
    with pytest.raises(OptionError, match="--overwrite"):
        import_frigate("config.yml")
    with pytest.raises(OptionError, match="also an input"):
        import_frigate("config.yml", out="config.yml", overwrite=True)
    assert (Path("site.toml").read_text(), Path("config.yml").read_text()) == ("original", CONFIG)
    import_frigate("config.yml", overwrite=True)
    assert list(load_site("site.toml").cameras) == ["door", "yard"]


@pytest.mark.parametrize("directory", ["storage", "storage/recordings"])
def test_recordings_are_listed_in_utc_for_their_camera_only(directory):
    for camera in ("door", "door@sub", "door2"):
        path = Path(f"storage/recordings/2027-01-02/20/{camera}/14.05.mp4")
        path.parent.mkdir(parents=True)
        path.touch()
    result = import_frigate("config.yml", out="depot/site.toml", recordings=directory)
    naming = NamingOptions(timezone=result.site.timezone)
    (recording,) = list_camera_recordings(result.site.cameras["door"], naming).recordings
    assert recording.path.parent.name == "door"
    assert recording.start_time == datetime(2027, 1, 2, 20, 14, 5, tzinfo=UTC)
    assert not any("--recordings" in note for note in result.notes)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([*string.punctuation, "é", "%40", "${PATH}", '"""']), max_size=5))
def test_password_is_literal_text(fragments):
    password = "p" + "".join(fragments)
    template = password.replace("{", "{{").replace("}", "}}")
    camera, _ = import_camera(url=f"rtsp://admin:{template}@192.0.2.7/main")
    assert get_credentials(camera) == ("admin", password)


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("rtsp://{FRIGATE_A}:x{FRIGATE_B}@{FRIGATE_A}/a", "rtsp://cam:x%2F%2541@cam/a"),
        ("rtsp://a:${FRIGATE_A}@192.0.2.7/a", "rtsp://a:%24cam@192.0.2.7/a"),
        ("rtsp://a:${PATH}@192.0.2.7/a", "rtsp://a:%24%7BPATH%7D@192.0.2.7/a"),
        ("rtsp://a.b:%40@192.0.2.7/a", "rtsp://a.b:%40@192.0.2.7/a"),
        ("http://192.0.2.7/flv?password=${PATH}", "http://192.0.2.7/flv?password=$%7BPATH%7D"),
        ("http://192.0.2.7/{{a}}?user={FRIGATE_A}", "http://192.0.2.7/{a}?user=cam"),
        ("{FRIGATE_URL}", "rtsp://192.0.2.9/a"),
        ("rtsp://localhost:8554/door\n", "rtsp://[2001:db8::1]:8554/door"),
        ("rtsp://localhost.example/door", "rtsp://localhost.example/door"),
    ],
)
def test_url_is_converted(url, expected_url, monkeypatch):
    for name, value in {"A": "cam", "B": "/%41", "URL": "rtsp://192.0.2.9/a"}.items():
        monkeypatch.setenv(f"FRIGATE_{name}", value)
    camera, _ = import_camera(url=url, host="2001:db8::1")
    assert camera.get_stream_config().url == expected_url


@pytest.mark.parametrize(
    "url", ["rtmp://a:hunter2@192.0.2.7/a", "/dev/video0", "rtsp://a:hunter2@/a", "rtsp://a/\x1b"]
)
def test_unsupported_stream_leaves_only_recordings(url):
    camera, notes = import_camera({"record": {"enabled": True}}, url=url)
    assert camera.stream is None and camera.recordings
    assert "door: the stream is not imported" in notes and "hunter2" not in notes
    with pytest.raises(OptionError, match="no camera can be imported"):
        import_camera(url=url)


@pytest.mark.parametrize("arguments", ["preset-rtsp-udp", ["-rtsp_transport", "udp"]])
def test_udp_transport_is_inherited(arguments):
    assert import_camera(root={"ffmpeg": {"input_args": arguments}})[0].transport == "udp"


@pytest.mark.parametrize(
    ("root_mask", "camera_mask", "expected"),
    [
        (None, LEFT_MASK, (LEFT_POLYGON,)),
        (None, [LEFT_MASK, RIGHT_MASK, LEFT_MASK], (LEFT_POLYGON, RIGHT_POLYGON)),
        (None, ["0, 0, 160, 0, 160, 180", RIGHT_MASK], (LEFT_POLYGON, RIGHT_POLYGON)),
        (None, "-0.002,0,0.25,0,0.25,0.5", (LEFT_POLYGON,)),
        (None, {"a": {"coordinates": [LEFT_MASK, RIGHT_MASK]}}, (LEFT_POLYGON, RIGHT_POLYGON)),
        ([LEFT_MASK], [RIGHT_MASK], (RIGHT_POLYGON,)),
        (LEFT_MASK, "", ()),
        (
            {"a": {"coordinates": LEFT_MASK}},
            {"b": {"coordinates": RIGHT_MASK}},
            (LEFT_POLYGON, RIGHT_POLYGON),
        ),
        ({"a": {"coordinates": LEFT_MASK}}, {"a": {"enabled": False}}, ()),
        ({"a": {"coordinates": LEFT_MASK}}, {"a": None}, ()),
    ],
)
def test_motion_masks_become_ignored_areas(root_mask, camera_mask, expected):
    root = {"motion": {"mask": root_mask}, "detect": {"width": 640, "height": 360}}
    assert import_camera({"motion": {"mask": camera_mask}}, root)[0].ignore == expected


def test_pixel_mask_uses_frame_size_of_frigate_0_8():
    camera = {"width": 640, "height": 360, "motion": {"mask": "0,0,160,0,160,180"}}
    assert import_camera(camera)[0].ignore == (LEFT_POLYGON,)


@pytest.mark.parametrize(
    ("masks", "expected_count"), [("none", 0), ("motion", 1), ("all", 3)], ids=str
)
def test_masks_option_selects_kinds_and_notes_the_others(masks, expected_count):
    filters = {"person": {"mask": "0,1,0,0.9,0.1,1"}, "car": {"mask": "1,1,1,0.9,0.9,1"}}
    camera, notes = import_camera(
        {"motion": {"mask": LEFT_MASK}, "objects": {"mask": RIGHT_MASK, "filters": filters}},
        masks=masks,
    )
    assert len(camera.ignore) == expected_count
    assert notes.count("mask.1 is not imported") == 4 - expected_count


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ("0,0,160,0,160,180", "it is in pixels"),
        ("0,0,1.2,0,0.5,0.5", "its coordinates are neither"),
        ("0,0,-0.5,0,0.5,0.5", "it has a vertex outside"),
        ("0,0,nan,0,0.5,0.5", "it has a vertex outside"),
        ("0,0,0.5,0.5", "it does not have from 3"),
        ("0;0;1", "its coordinates are not"),
        ("0,0,0.5,0.5,0.5,0,0,0.5", "it crosses itself"),
        ("0,0,1,0,1,1,0,1", "it covers the whole frame"),
    ],
)
def test_invalid_mask_is_skipped_with_its_cause(mask, cause):
    camera, notes = import_camera({"motion": {"mask": [mask, LEFT_MASK]}})
    assert camera.ignore == (LEFT_POLYGON,)
    assert f"door: motion.mask.1 is not imported, because {cause}" in notes


def test_mask_of_cropped_frame_is_skipped():
    root = {"ffmpeg": {"output_args": {"detect": "-vf crop=640:360:0:0 -f rawvideo"}}}
    camera, notes = import_camera({"motion": {"mask": LEFT_MASK}}, root)
    assert camera.ignore == () and "transforms the frame" in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has no cameras"),
        (b"hunter2", "it has no cameras"),
        (b"a: hunter2\xff", "not UTF-8"),
        (b"a: 1\nb: [hunter2: }", "line 2 is not valid YAML"),
        (b"a: !secret hunter2", "line 1 is not valid YAML"),
        (b"a: !!int hunter2", "a value is not valid YAML"),
        (b"a: hunter2\na: 2", "line 2 repeats a key"),
        (b"cameras: {door: hunter2}", "cameras.door should be a valid dictionary"),
        (b"cameras: {door: {ffmpeg: {input: hunter2}}}", "cameras.door.ffmpeg.inputs is required"),
        (b"cameras: {'rtsp://a:hunter2@b': {}}", "cameras.…: Frigate allows only"),
        (b"motion: &a {a: *a}\ncameras: {door: {motion: *a}}", "recursive alias"),
        pytest.param(b"#" * (2**20 + 1), "limit of 1 MiB", id="oversized"),
    ],
)
def test_invalid_config_is_rejected_without_echoing_values(content, message):
    Path("config.yml").write_bytes(content)
    with pytest.raises(OptionError, match=message) as raised:
        import_frigate("config.yml")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert [path.name for path in Path().iterdir()] == ["config.yml"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "nvr:8554"}, "without a scheme or a port"),
        ({"recordings": "missing"}, "is not a directory"),
        ({"recordings": "{date}"}, "cannot express"),
        ({"role": "audio"}, "role must be record or detect"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    Path("{date}").mkdir()
    with pytest.raises(OptionError, match=message):
        import_frigate("config.yml", **options)
