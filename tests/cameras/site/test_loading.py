"""Loading and validating a site file."""

from datetime import datetime, time, timedelta
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxviolence import Camera, Hours, OptionError, load_site
from ctxviolence.video.connection import embed_credentials

SITE_TOML = """
model = "model.json"
timezone = "Europe/Rome"
notify = ["ntfys://ntfy.example.org/depot", { url = "${SLACK_URL}", attach = ["picture"] }]

[cameras."entrée"]
stream = "rtsp://192.0.2.7/stream"
user = "viewer"
password = "${DOOR_PASSWORD}"
ignore = [[[0.7, 0], [1, 0], [1, 0.3]]]
"""
DOOR_TOML = '[cameras.door]\nstream = "rtsp://a:s3cret@192.0.2.7/a"\n'


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "site.toml").write_bytes(text.encode(encoding))
        return load_site(tmp_path / "site.toml")

    return write_and_load


def test_environment_variables_are_required_only_to_connect(load_text, tmp_path, monkeypatch):
    site = load_text(SITE_TOML)
    assert (site.model, site.archive) == (tmp_path / "model.json", tmp_path / "incidents")
    assert site.cameras["entrée"].ignore == (((0.7, 0), (1, 0), (1, 0.3)),)
    with pytest.raises(OptionError, match=r"cameras\.entrée\.password: set .* DOOR_PASSWORD"):
        site.cameras["entrée"].get_stream_config()
    monkeypatch.setenv("DOOR_PASSWORD", "a#b/${HOME}%41")
    monkeypatch.setenv("SLACK_URL", "slack://s3cret")
    site = load_text(SITE_TOML)
    expected_url = "rtsp://viewer:a%23b%2F%24%7BHOME%7D%2541@192.0.2.7/stream"
    assert site.cameras["entrée"].get_stream_config().url == expected_url
    assert "a#b" not in repr(site) and "s3cret" not in repr(site)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bom_and_crlf_do_not_change_the_site(encoding, load_text):
    assert load_text(SITE_TOML.replace("\n", "\r\n"), encoding) == load_text(SITE_TOML)


@pytest.mark.parametrize("text", ['"07:30"', '"7.30"', "07:30:00"])
def test_digest_time_is_text_or_a_toml_time(text, load_text):
    assert load_text(f"digest_time = {text}\n{DOOR_TOML}").digest_time == time(7, 30)


def test_frigate_and_home_assistant_targets(load_text, monkeypatch):
    monkeypatch.setenv("FRIGATE_ADMIN", "s3cret")
    site = load_text(
        'notify = [{ frigate = "https://b", user = "a", password = "${FRIGATE_ADMIN}" }, '
        f'{{ url = "mqtt://b/c", home_assistant = true }}, "mqtt://b/d"]\n{DOOR_TOML}trial = true'
    )
    assert site.notify[0].is_frigate and site.notify[0].password == "s3cret"
    assert [target.discovery_prefix for target in site.notify] == [None, "homeassistant", None]
    assert site.cameras["door"].trial and site.digest_time is None and "s3cret" not in repr(site)


def test_loaded_camera_equals_directly_constructed_camera(load_text):
    assert load_text(DOOR_TOML).cameras["door"] == Camera("door", "rtsp://a:s3cret@192.0.2.7/a")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (
            DOOR_TOML + 'pasword = "s3cret"',
            "cameras.door.pasword is not a key; did you mean password?",
        ),
        (DOOR_TOML + "password = 1234", "cameras.door.password should be a string; write it like"),
        (DOOR_TOML + "password = s3cret", 'line 3, column 12); write each line as key = "text"'),
        (DOOR_TOML + "keep_days = 3", "move it to the top of the file"),
        (
            DOOR_TOML + "threshold = 80",
            "threshold should be less than 1; write it like threshold = 0.8",
        ),
        (DOOR_TOML + "ignore = [[[0, 0], [640, 0], [640, 100]]]", "as fractions of the frame"),
        (
            DOOR_TOML + "ignore = [[0, 0], [0.5, 0], [0, 0.5], [0.5, 0.5]]",
            "polygon 1 crosses itself",
        ),
        (DOOR_TOML + "ignore = [[[0, 0], [1, 0], [1, 1], [0, 1]]]", "covers the whole frame"),
        (DOOR_TOML + 'active = "nights"', "cameras.door.active: 'nights' in 'nights' is not a day"),
        (DOOR_TOML + 'recordings = "/srv/{dat}/a.mp4"', "did you mean {date}?"),
        (DOOR_TOML + 'recordings = "C:\\nvr\\door"', "in 'single quotes'"),
        (DOOR_TOML + 'recordings = "C:\\nvr"', "in 'single quotes'"),
        (DOOR_TOML + DOOR_TOML.replace("door", "Door"), "differ only in letter case"),
        (DOOR_TOML.replace("rtsp", "rstp"), "cameras.door.stream: a stream's URL must start"),
        (
            'timezone = "Europe/Roma"\n' + DOOR_TOML,
            "timezone: 'Europe/Roma' is not a time zone: did",
        ),
        ("keep_days = 0\n" + DOOR_TOML, "keep_days should be greater than 0"),
        ('notify = [{ attach = ["picture"] }]\n' + DOOR_TOML, "notify 1: set either url"),
        *(
            (f"{line}\n{DOOR_TOML}", message)
            for line, message in {
                'review_url = "https://example.org/?token=s3cret"': "must have no token",
                'review_url = "https://example.org/#s3cret"': "must have no token",
                'review_url = "https://a:s3cret@example.org"': "must have no token",
                'review_url = "example.org:8470"': "write review_url like",
                'digest_time = "24:00"': "digest_time: write a time",
                "digest_time = 7": "digest_time should be a string",
                'notify = [{ url = "a://b", password = "s3cret" }]': "password applies only",
                'notify = [{ frigate = "http://b", user = "a" }]': "both user and password",
                'notify = [{ frigate = "http://b", cameras = "dor" }]': "cameras lists 'dor'",
            }.items()
        ),
        ('archive = " "\n' + DOOR_TOML, "archive should have at least 1 character"),
        (DOOR_TOML.replace("192.0.2.7", "[door]"), "has no valid host"),
        ("[cameras.door]", "set stream, recordings or both"),
        ("", "name each camera"),
    ],
)
def test_validation_error_names_key_and_fix(text, expected_message, load_text):
    with pytest.raises(OptionError) as exception_info:
        load_text(text)
    message = str(exception_info.value)
    assert expected_message in message and "site.toml" in message and "s3cret" not in message


# After percent-encoding, these are within the length limit of RTSP credentials.
@given(
    st.text(st.characters(codec="utf-8"), min_size=1, max_size=10)
    | st.text(st.characters(codec="ascii"), max_size=20).map(lambda text: text + "@:" * 30)
)
def test_any_password_round_trips_without_changing_host(password):
    parts = urlsplit(embed_credentials("rtsp://camera.example:554/a?b=c", "viewer", password))
    assert (parts.hostname, parts.port, parts.query) == ("camera.example", 554, "b=c")
    assert unquote(parts.password) == password


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("admin:pa#ss@cam/a", "admin:pa%23ss@cam/a"),
        ("admin:123#x@cam/a", "admin:123%23x@cam/a"),
        ("admin:p@s#s@cam/a", "admin:p%40s%23s@cam/a"),
        ("admin:a/b?c@cam/a", "admin:a%2Fb%3Fc@cam/a"),
        ("admin:pa%23ss@cam/a", "admin:pa%23ss@cam/a"),
        ("192.0.2.7:554/user=a&password=b@c", "192.0.2.7:554/user=a&password=b@c"),
        ("[::1]:554/a", "[::1]:554/a"),
    ],
)
def test_password_in_url_is_not_parsed_as_host(text, expected):
    assert embed_credentials(f"rtsp://{text}") == f"rtsp://{expected}"


def test_url_with_ambiguous_host_is_rejected():
    with pytest.raises(OptionError, match="may end its password"):
        embed_credentials("rtsp://admin:123/x@cam/a")


@pytest.mark.parametrize(
    ("text", "expected_hours"),
    [
        ("22:00-02:00", {24 * day + hour for day in range(7) for hour in (0, 1, 22, 23)}),
        ("Sat, Sun", set(range(120, 168))),
        ("sun - mon 23:00 – 1:00", {167, 0, 23, 24}),
        ("Tuesday 9:00 to 11:00", {33, 34}),
    ],
)
def test_active_hours_are_parsed(text, expected_hours):
    camera = Camera("door", active=(Hours.parse(text),))
    monday = datetime(2027, 1, 4)
    active_hours = {h for h in range(168) if camera.is_active(monday + timedelta(hours=h))}
    assert active_hours == expected_hours
