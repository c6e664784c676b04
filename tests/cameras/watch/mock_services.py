"""Notification services on loopback, with the failure modes of the real ones."""

import email
import getpass
import json
import socketserver
import subprocess
import threading
from contextlib import contextmanager

from experiments.servers import wait_for_port
from tests.conftest import send_response


def read_body(handler):
    return handler.rfile.read(int(handler.headers["Content-Length"] or 0))


class NtfyServer:
    """Rejects attachments with code 40014, like a server without `attachment-cache-dir`."""

    def __init__(self, serve):
        self.messages = []
        self.upload_count = 0
        self.url = (
            serve(lambda handler: self._send_reply(handler)).replace("http", "ntfy") + "/depot"
        )

    def _send_reply(self, handler):
        body = read_body(handler)
        if "filename=" in handler.path:
            self.upload_count += 1
            error = {"code": 40014, "http": 400, "error": "attachments not allowed"}
            send_response(handler, json.dumps(error).encode(), 400)
        else:
            self.messages.append(json.loads(body))
            send_response(handler, b"{}")


class SlackApi:
    """Serves a bot that lacks the scope `files:write`. The channel `#missing` does not exist."""

    def __init__(self, serve, monkeypatch):
        self.posted_channels = []
        self.rejection_count = 0
        self.url = "slack://xoxb-1234-1234-abc124/#alerts"
        api_url = serve(lambda handler: self._send_reply(handler)) + "/{}"
        monkeypatch.setattr("apprise.plugins.slack.NotifySlack.api_url", api_url)
        monkeypatch.setattr("apprise.plugins.slack.NotifySlack.request_rate_per_sec", 0)

    def _send_reply(self, handler):
        channel = json.loads(read_body(handler)).get("channel")
        if handler.path == "/chat.postMessage" and channel != "#missing":
            self.posted_channels.append(channel)
            response = {"ok": True, "channel": "C123"}
        else:
            self.rejection_count += 1
            response = {"ok": False, "error": "channel_not_found" if channel else "missing_scope"}
        send_response(handler, json.dumps(response).encode())


class _SmtpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 mock\r\n")
        for line in self.rfile:
            command = line[:4].upper()
            if command == b"EHLO":
                response = b"250-mock\r\n250 AUTH PLAIN"
            elif command == b"AUTH":
                response = b"235 accepted" if self.server.accepts_login else b"535 wrong password"
            elif command == b"DATA":
                response = self._receive_message()
            else:
                response = b"250 ok"
            self.wfile.write(response + b"\r\n")

    def _receive_message(self):
        self.wfile.write(b"354 continue\r\n")
        content = b"".join(iter(self.rfile.readline, b".\r\n"))
        if len(content) > self.server.max_message_bytes:
            return b"552 message size exceeds the limit"
        self.server.subjects.append(email.message_from_bytes(content)["Subject"])
        return b"250 queued"


@contextmanager
def run_smtp_server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _SmtpHandler) as server:
        server.daemon_threads = True
        server.accepts_login = True
        server.max_message_bytes = 10_000
        server.subjects = []
        server.url = (
            f"mailto://user:s3cret@127.0.0.1:{server.server_address[1]}"
            "?smtp=127.0.0.1&from=watch@example.org&to=guard@example.org"
        )
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def run_mosquitto(program, directory, port, *, use_tls=False, password=None):
    """Run a broker, and yield a function that counts the messages published to it."""
    log_path = directory / "mosquitto.log"
    lines = [
        f"listener {port} 127.0.0.1",
        f"user {getpass.getuser()}",
        f"log_dest file {log_path}",
        "log_type all",
        f"allow_anonymous {'false' if password else 'true'}",
    ]
    if use_tls:
        arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        arguments += " -subj /CN=127.0.0.1 -keyout key.pem -out certificate.pem"
        command = [program("openssl"), *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        lines += ["certfile certificate.pem", "keyfile key.pem"]
    if password:
        command = [program("mosquitto_passwd"), "-b", "-c", "passwords", "user", password]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        lines.append("password_file passwords")
    (directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
    with subprocess.Popen([program("mosquitto"), "-c", "mosquitto.conf"], cwd=directory) as broker:
        try:
            wait_for_port(port, "mosquitto")
            yield lambda: log_path.read_text().count("Received PUBLISH")
        finally:
            broker.kill()
