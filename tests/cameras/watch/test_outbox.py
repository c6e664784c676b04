"""Retries, attachment fallback and escalation, against services on loopback."""

import base64
import io
import json
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import av
import pytest
from PIL import Image

from ctxviolence import Event, Site, Target, check
from ctxviolence.cameras.archive.database import connect_archive
from ctxviolence.cameras.watch.outbox import Outbox
from ctxviolence.cameras.watch.targets import Sender
from ctxviolence.cameras.watch.write_queue import ArchiveWriter
from ctxviolence.support.errors import OptionError
from experiments.servers import find_free_port
from tests.cameras.watch.conftest import wait_until
from tests.cameras.watch.mock_services import (
    NtfyServer,
    SlackApi,
    run_mosquitto,
    run_smtp_server,
)

pytestmark = pytest.mark.usefixtures("short_backoff")

SLACK_WEBHOOK_URL = "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"
PUSHOVER_URL = f"pover://{'u' * 30}@{'a' * 30}"


class RunningOutbox:
    def __init__(self, directory, targets, outage_seconds):
        self.reports = []
        self._writer = ArchiveWriter(directory, self.reports.append)
        senders = [Sender(target) for target in targets]
        self._outbox = Outbox(
            senders, self._writer, self.reports.append, outage_seconds=outage_seconds
        )
        with connect_archive(directory) as archive:
            self._outbox.load_pending(archive, None)
        self.post = self._outbox.post_event
        self.deliveries = list(self._outbox.deliveries.values())
        self._threads = [
            threading.Thread(target=worker, daemon=True) for worker in self._outbox.get_workers()
        ]
        for thread in self._threads:
            thread.start()

    def wait_until_empty(self):
        wait_until(lambda: not any(map(len, self.deliveries)))

    def close(self):
        self._outbox.close()
        wait_until(lambda: not any(thread.is_alive() for thread in self._threads))
        self._writer.close()


@pytest.fixture
def start_outbox(tmp_path, serve):  # requests `serve` so that its servers are stopped last
    with ExitStack() as stack:

        def start(*targets, outage_seconds=0):
            outbox = RunningOutbox(tmp_path, targets, outage_seconds)
            stack.callback(outbox.close)
            return outbox

        yield start


@pytest.fixture
def alert(tmp_path):
    snapshot_path = tmp_path / "alert.jpg"
    clip_path = tmp_path / "alert.mp4"
    snapshot_path.write_bytes(bytes(50_000))
    clip_path.write_bytes(bytes(80_000))
    return Event("alert", "door", snapshot=str(snapshot_path), id="first", clip=str(clip_path))


@pytest.fixture
def smtp_server(monkeypatch):
    monkeypatch.setattr("apprise.plugins.email.base.NotifyEmail.request_rate_per_sec", 0)
    with run_smtp_server() as server:
        yield server


def create_webhook_target(name, webhook):
    return Target(name, webhook.address, is_webhook=True)


def create_json_target(webhook, *attach):
    return Target("json", webhook.address.replace("http", "json"), attach=attach)


def list_accepted_events(webhook):
    return [post["event"] for post in webhook.accepted]


@pytest.mark.parametrize("status", [302, 400, 401, 503])
def test_rejected_alerts_are_retried_and_escalated_once(status, start_outbox, hook, alert):
    failing = hook()
    healthy = hook()
    failing.status = lambda body: status
    outbox = start_outbox(create_webhook_target("1", failing), create_webhook_target("2", healthy))
    outbox.post(alert)
    outbox.post(replace(alert, id="second"))
    wait_until(lambda: len(failing.requests) > 10)
    assert [delivery.is_failing for delivery in outbox.deliveries] == [True, False]
    failing.status = lambda body: 200
    outbox.wait_until_empty()
    assert sorted(post["id"] for post in failing.accepted) == ["first", "second"]
    (escalation,) = (post for post in healthy.accepted if post["event"] == "undelivered")
    assert escalation["detail"].startswith("1: the alert message")
    assert f"HTTP status {status}" in escalation["detail"]
    assert [event.id for event in outbox.reports] == ["first", "second"]
    assert not outbox.deliveries[0].is_failing


def test_escalation_waits_for_outage_seconds_and_repeats_per_outage(start_outbox, hook, alert):
    failing = hook()
    healthy = hook()
    targets = create_webhook_target("1", failing), create_webhook_target("2", healthy)
    outbox = start_outbox(*targets, outage_seconds=0.5)
    for outage_count in (1, 2):
        failing.status = lambda body: 401
        start_time = time.monotonic()
        outbox.post(replace(alert, id=str(outage_count)))
        wait_until(lambda expected=2 * outage_count: len(healthy.accepted) == expected)
        assert time.monotonic() - start_time >= 0.5
        failing.status = lambda body: 200
        outbox.wait_until_empty()
    assert list_accepted_events(healthy) == ["alert", "undelivered"] * 2


def test_backoff_limits_retries_but_does_not_delay_a_new_alert(
    start_outbox, hook, alert, monkeypatch
):
    monkeypatch.setattr("ctxviolence.cameras.watch.outbox._BACKOFF_SECONDS", (0, 0, 3600))
    webhook = hook()
    webhook.status = lambda body: 400 if json.loads(body)["event"] == "offline" else 200
    outbox = start_outbox(create_webhook_target("1", webhook))
    outbox.post(Event("offline", "yard", id="state"))
    wait_until(lambda: outbox.reports)
    time.sleep(0.2)
    assert len(webhook.requests) == 3
    outbox.post(alert)
    wait_until(lambda: webhook.accepted)
    assert list_accepted_events(webhook) == ["alert"]


def test_rejected_state_is_superseded_by_the_cameras_next_state(start_outbox, hook):
    webhook = hook()
    webhook.status = lambda body: 400 if json.loads(body)["event"] == "blind" else 200
    outbox = start_outbox(create_webhook_target("1", webhook))
    outbox.post(Event("blind", "door", id="first"))
    outbox.post(Event("online", "door", id="second"))
    outbox.wait_until_empty()
    assert list_accepted_events(webhook) == ["online"]


def test_states_arrive_in_order_after_an_outage(start_outbox, hook):
    webhook = hook()

    def recover_before_oldest_state(body):
        is_recovering = len(webhook.requests) > 8 and json.loads(body)["event"] == "offline"
        return 200 if is_recovering or webhook.accepted else 503

    webhook.status = recover_before_oldest_state
    outbox = start_outbox(create_webhook_target("1", webhook))
    states = ["offline", "blind", "online"]
    for state in states:
        outbox.post(Event(state, "door", id=state))
    outbox.wait_until_empty()
    assert list_accepted_events(webhook) == states


@pytest.mark.parametrize(
    ("later_runs", "expected_counts"),
    [
        pytest.param([{"1": "corrected"}], [0, 1], id="url corrected"),
        pytest.param([{"1": "corrected", "2": "original"}], [1, 0], id="target moved"),
        pytest.param([{}, {"1": "original"}], [1, 0], id="target removed, then restored"),
        pytest.param([{}, {"1": "corrected"}], [0, 0], id="target removed, then another added"),
    ],
)
def test_queued_alert_follows_its_target(later_runs, expected_counts, start_outbox, hook, alert):
    webhooks = {"original": hook(), "corrected": hook()}
    webhooks["original"].status = lambda body: 401
    outbox = start_outbox(create_webhook_target("1", webhooks["original"]))
    outbox.post(alert)
    outbox.close()
    webhooks["original"].status = lambda body: 200
    for run in later_runs:
        targets = [create_webhook_target(name, webhooks[label]) for name, label in run.items()]
        start_outbox(*targets).close()
    assert [len(webhook.accepted) for webhook in webhooks.values()] == expected_counts


def test_default_ntfy_server_receives_the_text(start_outbox, serve, alert):
    ntfy = NtfyServer(serve)
    outbox = start_outbox(Target("ntfy", ntfy.url, attach=("picture", "clip")))
    outbox.post(alert)
    outbox.post(replace(alert, event="clip"))
    outbox.wait_until_empty()
    titles = [message["title"] for message in ntfy.messages]
    assert titles == ["Possible violence: door", "Clip of the alert: door"]
    assert "the clip could not be attached" in ntfy.messages[1]["message"]
    assert ntfy.upload_count == 4
    assert [event.detail.rpartition(" without its ")[2] for event in outbox.reports] == [
        "picture",
        "clip",
    ]


def test_slack_bot_without_upload_scope_receives_the_text_once(
    start_outbox, serve, alert, monkeypatch
):
    slack = SlackApi(serve, monkeypatch)
    outbox = start_outbox(Target("slack", slack.url, attach=("picture",)))
    outbox.post(alert)
    outbox.post(replace(alert, id="second"))
    outbox.wait_until_empty()
    assert slack.posted_channels == ["#alerts", "#alerts"]
    assert slack.rejection_count == 4


def test_invalid_recipient_causes_no_duplicates_for_others(start_outbox, serve, alert, monkeypatch):
    slack = SlackApi(serve, monkeypatch)
    start_outbox(Target("slack", f"{slack.url}/#missing")).post(alert)
    wait_until(lambda: slack.rejection_count >= 5)
    assert slack.posted_channels == ["#alerts"]


def test_all_chunks_of_a_split_message_are_sent(start_outbox, hook, alert, monkeypatch):
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.body_maxlen", 20)
    webhook = hook()
    outbox = start_outbox(Target("1", f"{create_json_target(webhook).address}?overflow=split"))
    outbox.post(alert)
    outbox.wait_until_empty()
    assert len(webhook.accepted) > 1
    assert webhook.accepted[-1]["message"].endswith("first")


def test_smtp_size_limit_blocks_no_message(start_outbox, smtp_server, alert):
    outbox = start_outbox(Target("mail", smtp_server.url, attach=("picture",)))
    outbox.post(alert)
    outbox.post(Event("offline", "door", id="state"))
    outbox.wait_until_empty()
    assert smtp_server.subjects == ["Possible violence: door", "Camera offline: door"]


def test_wrong_smtp_password_is_escalated(start_outbox, smtp_server, hook, alert):
    smtp_server.accepts_login = False
    healthy = hook()
    outbox = start_outbox(Target("mail", smtp_server.url), create_json_target(healthy))
    outbox.post(alert)
    wait_until(lambda: len(healthy.accepted) == 2)
    assert healthy.accepted[1]["title"] == "Another notification target is failing: door"
    assert "mail: the alert message" in healthy.accepted[1]["message"]
    assert "s3cret" not in str(healthy.accepted) + str(outbox.reports)
    smtp_server.accepts_login = True
    outbox.wait_until_empty()
    assert smtp_server.subjects == ["Possible violence: door"]


def test_wrong_mqtt_password_is_escalated(
    start_outbox, program, hook, alert, tmp_path, monkeypatch
):
    monkeypatch.setattr("ctxviolence.cameras.watch.targets._BASE_TIMEOUT_SECONDS", 0.2)
    port = find_free_port()
    healthy = hook()
    url = f"mqtt://user:s3cret@127.0.0.1:{port}/alerts?cto=0.2&rto=0.2"
    initial_threads = set(threading.enumerate())
    with run_mosquitto(program, tmp_path, port, password="other") as count_messages:
        outbox = start_outbox(Target("mqtt", url), create_json_target(healthy))
        outbox.post(alert)
        wait_until(lambda: len(healthy.accepted) == 2)
        outbox.close()
        assert count_messages() == 0
    assert "mqtt: the alert message" in healthy.accepted[1]["message"]
    assert "s3cret" not in str(healthy.accepted) + str(outbox.reports)
    assert len(outbox.deliveries[0]) == 1
    wait_until(
        lambda: not any("paho" in t.name for t in {*threading.enumerate()} - initial_threads)
    )


@pytest.mark.filterwarnings("ignore:ssl.PROTOCOL_TLS is deprecated")
def test_mqtts_recovers_if_the_broker_was_down_at_first(start_outbox, program, alert, tmp_path):
    port = find_free_port()
    outbox = start_outbox(Target("mqtt", f"mqtts://127.0.0.1:{port}/alerts?verify=no"))
    outbox.post(alert)
    wait_until(lambda: outbox.reports)
    with run_mosquitto(program, tmp_path, port, use_tls=True) as count_messages:
        outbox.wait_until_empty()
        assert count_messages() >= 1


def test_slow_upload_succeeds_and_delays_no_alert(start_outbox, hook, alert, monkeypatch):
    monkeypatch.setattr("ctxviolence.cameras.watch.targets._BASE_TIMEOUT_SECONDS", 4)
    webhook = hook()
    upload_started = threading.Event()

    def respond_slowly_to_uploads(body):
        if json.loads(body)["attachments"]:
            upload_started.set()
            time.sleep(4.5)  # longer than Apprise's default timeout
        return 200

    webhook.status = respond_slowly_to_uploads
    outbox = start_outbox(create_json_target(webhook, "clip"))
    outbox.post(replace(alert, event="clip"))
    wait_until(upload_started.is_set)
    outbox.post(replace(alert, id="second"))
    outbox.wait_until_empty()
    assert [len(post["attachments"]) for post in webhook.accepted] == [0, 1]
    assert not outbox.reports


def test_queued_clip_is_dropped_if_attach_no_longer_lists_it(start_outbox, hook, alert):
    webhook = hook()
    webhook.status = lambda body: 503
    first_run = start_outbox(create_json_target(webhook, "clip"))
    first_run.post(alert)
    first_run.post(replace(alert, event="clip"))
    first_run.close()
    webhook.status = lambda body: 200
    start_outbox(create_json_target(webhook)).wait_until_empty()
    assert [post["title"] for post in webhook.accepted] == ["Possible violence: door"]


@pytest.mark.parametrize(
    ("url", "attachment", "expected_error"),
    [
        (SLACK_WEBHOOK_URL, "picture", "Slack accepts attachments only in bot mode"),
        (f"wxteams://{'a' * 80}", "picture", "Teams accepts attachments only in bot mode"),
        ("notifyre://key/+15555550100", "picture", "Notifyre accepts attachments only in fax"),
        (f"groupme://{'a' * 26}", "picture", "GroupMe accepts attachments only with an access"),
        (PUSHOVER_URL, "clip", "Pushover accepts no clips"),
        ("psafers://key", "clip", "Pushsafer accepts no clips"),
        ("mqtt://127.0.0.1/alerts", "picture", "accepts no attachments"),
    ],
)
def test_attachment_that_a_service_would_discard_is_an_error(url, attachment, expected_error):
    with pytest.raises(OptionError, match=expected_error):
        Sender(Target("1", url, attach=(attachment,)))


def test_pushover_accepts_pictures(alert):
    sender = Sender(Target("1", PUSHOVER_URL, attach=("picture",)))
    assert str(sender.get_attachment(alert)) == alert.snapshot


def test_check_sends_the_attachments_of_an_alert(hook, serve, tmp_path):
    full = hook()
    plain = hook()
    webhook = hook()
    ntfy = NtfyServer(serve)
    targets = (
        create_json_target(full, "picture", "clip"),
        create_json_target(plain),
        replace(create_webhook_target("webhook", webhook), attach=("picture",)),
        Target("ntfy", ntfy.url, attach=("picture",)),
    )
    site = Site(tmp_path / "model.json", tmp_path, notify=targets)
    *accepted, rejected = check(site, out=tmp_path, notify=True)[-4:]
    assert [finding.errors for finding in accepted] == [[], [], []]
    picture, clip = (base64.b64decode(post["attachments"][0]["base64"]) for post in full.accepted)
    assert Image.open(io.BytesIO(picture)).size == (1280, 720)
    with av.open(io.BytesIO(clip)) as container:
        assert next(container.decode(video=0)).height == 360
    assert [(post["type"], post["attachments"]) for post in plain.accepted] == [("warning", [])]
    (post,) = webhook.accepted
    assert post["event"] == "test"
    assert base64.b64decode(post["snapshot_jpeg"]) == picture
    assert len(ntfy.messages) == 1
    assert "only without its picture" in rejected.errors[0]
