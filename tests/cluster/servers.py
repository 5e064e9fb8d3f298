"""A real PostgreSQL and Temporal's dev server, on loopback, for the length of a block."""

import contextlib
import itertools
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import platformdirs
import psycopg
import pytest

CACHE = platformdirs.user_cache_path("agentloop")
PASSWORD = "hunter2-of-the-tests"
START_SECONDS = 90


def free_port():
    """Below the ports that clients are given, so that none takes it during a restart."""
    while True:
        address = "127.0.0.1", random.randrange(20_000, 30_000)
        with contextlib.suppress(OSError), socket.create_server(address):
            return address[1]


def install(package, program, prefix, environment):
    """The path of `program`, from conda-forge's `package`, which goes into `prefix` if need be."""
    path, is_whole = prefix / "bin" / program, prefix / "installed"
    if is_whole.exists():
        return path
    if not (micromamba := shutil.which("micromamba")):
        pytest.fail(
            f"These tests need {program}. Put it on PATH (conda-forge's package is {package}), "
            "or install micromamba, with which they fetch it themselves.",
            pytrace=False,
        )
    shutil.rmtree(prefix, ignore_errors=True)
    command = [micromamba, "create", "--yes", "--quiet", "--root-prefix", CACHE / "micromamba"]
    command += ["--prefix", prefix, "--override-channels", "--channel", "conda-forge", package]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    if done.returncode:
        pytest.fail(
            f"micromamba could not install {package}. Put {program} on PATH.\n{done.stderr}",
            pytrace=False,
        )
    is_whole.touch()
    return path


class Process:
    """A server's process. It stays in pytest's process group, so Ctrl-C reaches it too."""

    def __init__(self, command, log, stop_signal, **options):
        self._log, self._stop_signal = log, stop_signal
        with log.open("a") as output:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
            )

    def wait_until(self, is_ready):
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"The server did not start:\n{self._log.read_text()[-4000:]}")
            time.sleep(0.1)

    def stop(self):
        self._process.send_signal(self._stop_signal)
        try:
            self._process.wait(120)  # on a busy disk, PostgreSQL's last checkpoint is slow
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Postgres:
    """Its methods block, so call them in a thread while turns run. The port never changes."""

    def __init__(self, folder, environment):
        self.port = free_port()
        self._folder = folder
        self._names = (f"test{number}" for number in itertools.count())
        self._process = None
        self._options = {"cwd": folder, "env": {"PATH": os.defpath, "LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._programs = self._find_initdb(environment).parent
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        command = [self._programs / "initdb", "--pgdata=data", "--username=postgres", "--no-sync"]
        command += ["--encoding=UTF8", "--auth=scram-sha-256", "--pwfile=password"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **self._options)
        if done.returncode:
            pytest.fail(f"initdb failed:\n{done.stderr}")

    def url_of(self, database):
        return f"postgresql://postgres:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database. `options` are those of CREATE DATABASE."""
        name = next(self._names)
        with psycopg.connect(self.url_of("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url_of(name)

    def start(self):
        """Return once it takes connections. Does nothing if it is running."""
        if self._process is None:
            command = [self._programs / "postgres", "-D", "data", "-p", str(self.port)]
            command += ["-h", "127.0.0.1", "-c", "unix_socket_directories="]
            self._process = Process(command, self._folder / "log", signal.SIGINT, **self._options)
            self._process.wait_until(self._is_ready)

    def stop(self):
        """A fast shutdown, which cuts every connection."""
        if self._process is not None:
            self._process.stop()
            self._process = None

    def restart(self):
        self.stop()
        self.start()

    def _is_ready(self):
        try:
            psycopg.connect(self.url_of("postgres"), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def _find_initdb(self, environment):
        on_path = [Path(path).resolve() for path in [shutil.which("initdb")] if path]
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
        for path in on_path + debians:
            with contextlib.suppress(PermissionError):  # as under root's home
                subprocess.run([path, "--version"], capture_output=True, **self._options)
                return path
        # Nobody else can read root's cache, so there it holds only the downloads.
        home = self._folder if "user" in self._options else CACHE
        return install("postgresql", "initdb", home / "postgresql", environment)


@contextlib.contextmanager
def run_postgres(environment):
    # Not under pytest's own folder, which only its user may enter.
    with tempfile.TemporaryDirectory(prefix="agentloop-postgres-") as folder:
        server = Postgres(Path(folder), environment)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def run_temporal(environment, *settings):
    """Gives its "host:port", once the namespace "default" is there.

    Each of `settings` is a "NAME=VALUE" of the server's dynamic configuration.
    """
    program = shutil.which("temporal") or install(
        "temporalio-cli", "temporal", CACHE / "temporalio-cli", environment
    )
    port = free_port()
    address = f"127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="agentloop-temporal-") as folder:
        # A home of its own, so that no profile of the developer's names another server.
        env = {"HOME": folder, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}

        def is_ready():
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)):
                    return False
            ask = [program, "operator", "namespace", "describe", "--namespace", "default"]
            ask += ["--address", address, "--command-timeout", "10s"]
            return subprocess.run(ask, env=env, capture_output=True, timeout=30).returncode == 0

        command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", str(port), *(f"--dynamic-config-value={each}" for each in settings)]
        process = Process(command, Path(folder, "log"), signal.SIGTERM, env=env)
        try:
            process.wait_until(is_ready)
            yield address
        finally:
            process.stop()
