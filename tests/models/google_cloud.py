"""A loopback server that issues Google's access tokens and answers as Vertex AI."""

import contextlib
import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.wire.harness import FORMATS

TOKEN = "ya29.access-token-"


@functools.cache
def private_key():
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        cloud, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/token":
            cloud.grants.append(body)
            token = {"access_token": f"{TOKEN}{len(cloud.grants)}", "expires_in": cloud.lifetime}
            cloud.asked.set()
            assert cloud.may_issue.wait(10)
            self.answer(*(cloud.token_error or (200, token)))
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        cloud.requests.append(
            SimpleNamespace(url=self.path, headers=headers, body=json.loads(body))
        )
        if status := cloud.refuse(bearer := headers.get("authorization", "")):
            self.answer(status, {"error": {"code": status, "message": f"Refused {bearer}"}})
        else:
            reply = FORMATS["anthropic" if "RawPredict" in self.path else "gemini"].last_reply
            self.answer(200, reply, "text/event-stream")

    def answer(self, status, body, content_type="application/json"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Cloud(ThreadingHTTPServer):
    request_queue_size = 64
    daemon_threads = False

    def __init__(self, key_file):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.key_file = f"http://127.0.0.1:{self.server_port}", key_file
        self.grants, self.requests = [], []
        self.lifetime, self.token_error, self.refuse = 3600, None, lambda _: None
        self.asked, self.may_issue = threading.Event(), threading.Event()
        self.may_issue.set()
        self.write_key_file()

    def write_key_file(self, **changes):
        account = {
            "type": "service_account",
            "project_id": "from-file",
            "private_key": private_key(),
            "client_email": "agent@from-file.iam.gserviceaccount.com",
            "token_uri": f"{self.url}/token",
        }
        self.key_file.write_text(json.dumps(account | changes))


@contextlib.contextmanager
def serving_cloud(key_file):
    with Cloud(key_file) as cloud:
        thread = threading.Thread(target=cloud.serve_forever, args=[0.01])
        thread.start()
        try:
            yield cloud
        finally:
            cloud.may_issue.set()
            cloud.shutdown()
            thread.join()
