"""Shared fixtures. They keep every test away from the developer's keys, proxies and network."""

import compileall
import gc
import importlib.util
import ipaddress
import os
import socket
import sys
from pathlib import Path

import pytest

# Last, so that `tests` and `examples` can be imported but an installed agentloop still wins.
sys.path.append(str(Path(__file__).parent.parent))
pytest.register_assert_rewrite("tests.store.conformance")

VENDOR_PREFIXES = ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "AZURE_OPENAI_", "OLLAMA_")
VENDOR_PREFIXES += ("CLOUD_ML_", "GCLOUD_")
CLEARED_SUFFIXES = ("_API_KEY", "_BASE_URL", "_PROXY")

# Without credentials, google-auth would read gcloud's and look for a metadata server. It reads
# these as it is imported, which is before any fixture runs.
os.environ.update(
    NO_GCE_CHECK="true",
    GCE_METADATA_HOST="127.0.0.1:1",
    GCE_METADATA_IP="127.0.0.1:1",
    CLOUDSDK_CONFIG=str(Path(__file__).parent / "no-gcloud-config"),
)

# Nor may botocore find the developer's keys, in variables or files, or ask a metadata server.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(
    dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    AWS_EC2_METADATA_DISABLED="true",
)


class LoopbackGuard:
    """Refuses this process's lookups of, and traffic to, anything but loopback."""

    def __init__(self):
        self.refused = []

    def allows(self, host):
        host = os.fsdecode(host or "")
        if host.lower() in ("", "localhost"):
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified

    def check_host(self, host):
        if not self.allows(host):
            self.refused.append(host)
            pytest.fail(f"Tests may reach only loopback, not {host!r}. Start a local server.")

    def check_address(self, address):
        # Anything else is a Unix socket's path, or None for a socket that is already connected.
        if isinstance(address, tuple) and isinstance(address[0], str | bytes):
            self.check_host(address[0])

    def audit(self, event, args):
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            self.check_address(args[1])
        elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
            self.check_host(args[0])
        elif event == "socket.getnameinfo":
            self.check_address(args[0])

    def wrap(self, method):
        def checked(sock, *args):
            self.check_address(args[-1])
            return method(sock, *args)

        return checked


@pytest.fixture(scope="session", autouse=True)
def outside_environment():
    """Clears keys, base URLs and proxies. Gives the original variables, for installers."""
    original = dict(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        for name in original:
            if name.startswith(VENDOR_PREFIXES) or name.upper().endswith(CLEARED_SUFFIXES):
                patch.delenv(name)
        yield _Environment(original)


@pytest.fixture(scope="session", autouse=True)
def _bytecode():
    """Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package."""
    compileall.compile_dir(Path(importlib.util.find_spec("agentloop").origin).parent, quiet=2)


class _Environment(dict):
    def __repr__(self):  # pytest prints a failed test's arguments, and these may hold keys
        return "<environment>"


@pytest.fixture(scope="session", autouse=True)
def loopback_guard():
    guard = LoopbackGuard()
    sys.addaudithook(guard.audit)
    with pytest.MonkeyPatch.context() as patch:
        # Given a host name, these look it up before they raise their audit event.
        for name in ("connect", "connect_ex", "sendto"):
            patch.setattr(socket.socket, name, guard.wrap(getattr(socket.socket, name)))
        yield guard


@pytest.fixture(autouse=True)
def _fail_on_refused_traffic(loopback_guard):
    """Fails the test even if the refusal was caught, or raised in another thread."""
    yield
    refused, loopback_guard.refused = loopback_guard.refused, []
    assert not refused, f"The test tried to reach {refused}."


@pytest.fixture
def no_cycle_collector():
    """For a test that something is freed as soon as it is dropped."""
    gc.disable()
    yield
    gc.enable()
