"""A llama.cpp server on loopback, with a small real model. Downloads are cached."""

import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import attrs
import httpx
import platformdirs
import pytest

HERE = Path(__file__).parent
CACHE = platformdirs.user_cache_path("agentloop")


@attrs.frozen
class LlamaServer:
    url: str
    log: Path

    def is_ready(self):
        try:
            return httpx.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False

    def is_busy(self):
        [slot] = httpx.get(f"{self.url}/slots", timeout=60).raise_for_status().json()
        return slot["is_processing"]

    def wait_until_cancelled(self, count):
        # An idle slot alone could mean that the reply simply ran to its end.
        wait_until(lambda: self.count_cancellations() >= count, "a cancellation", seconds=30)
        wait_until(lambda: not self.is_busy(), "the slot to be freed", seconds=30)

    def count_cancellations(self):
        return self.log.read_bytes().count(b"cancel task")


def wait_until(condition, what, *, seconds):
    deadline = time.monotonic() + seconds
    while not condition():  # llama.cpp offers nothing to wait on
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.05)


def find_or_install_server(env):
    prefix = CACHE / "llama.cpp"
    if found := shutil.which("llama-server") or shutil.which(prefix / "bin" / "llama-server"):
        return found
    if not shutil.which("micromamba"):
        pytest.exit(
            "The live tests need llama.cpp. Put llama-server on PATH (for example with "
            "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`), or install "
            "micromamba (https://mamba.readthedocs.io) and they will fetch it.",
            returncode=1,
        )
    print(f"\nInstalling llama.cpp in {prefix}")
    create = ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge"]
    subprocess.run([*create, "llama.cpp=*=cpu*"], env=env, check=True)
    return prefix / "bin" / "llama-server"


def find_or_build_model(env):
    path = CACHE / "smollm2-360m-instruct-q8_0.gguf"
    if not path.exists():
        print(f"\nDownloading and converting the model into {path}")
        subprocess.run([sys.executable, HERE / "build_model.py", path], env=env, check=True)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def pytest_addoption(parser):
    parser.addoption(
        "--record", action="store_true", help="replace the cassette that the default tests replay"
    )


@pytest.fixture(scope="session")
def llama(outside_environment, tmp_path_factory):
    CACHE.mkdir(parents=True, exist_ok=True)
    program = find_or_install_server(outside_environment)
    model = find_or_build_model(outside_environment)
    port = free_port()
    server = LlamaServer(f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("llama") / "log")
    command = [
        *(program, "--model", model, "--host", "127.0.0.1", "--port", str(port), "--offline"),
        *("--threads", "1", "--ctx-size", "2048", "--parallel", "1", "--slots"),
        *("--temp", "0", "--n-predict", "200"),
        "--no-cache-prompt",  # or a reply depends on which test ran before
        # The model's own template drops tools.
        *("--jinja", "--chat-template-file", HERE / "tools.jinja"),
    ]
    with server.log.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def has_started():
            assert process.poll() is None, server.log.read_text(errors="replace")
            return server.is_ready()

        try:
            wait_until(has_started, f"llama-server to start; see {server.log}", seconds=120)
            print(f"\nllama-server is serving {model.name} at {server.url}")
            yield server
        finally:
            process.kill()  # it holds nothing worth a graceful exit
    print("\nllama-server has ended")
