"""The service's own checks and flags."""

import subprocess
import sys

import httpx

from tests.interop.web_chat.support import SERVICE


def test_other_sites_are_refused(service):
    """A foreign Host or Origin gets 403, and the page comes with its policy."""
    assert httpx.get(service.url, headers={"Host": "other.test"}).status_code == 403
    assert httpx.post(service.url, headers={"Origin": "http://other.test"}).status_code == 403
    assert "script-src 'self';" in httpx.get(service.url).headers["content-security-policy"]


def test_bad_flags_are_explained(service):
    """A port in use and an unknown provider each end with one plain error."""
    for flag, value, hint in [("--port", service.port, "--port"), ("--model", "no:x", "anthropic")]:
        command = [sys.executable, SERVICE, "--port", "0", flag, str(value)]
        done = subprocess.run(
            command, cwd=service.folder, capture_output=True, text=True, timeout=30
        )
        assert done.returncode == 1
        assert done.stderr.startswith("Error: ")
        assert hint in done.stderr
