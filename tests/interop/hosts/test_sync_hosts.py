"""Django under gunicorn, and a Celery worker."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_django(serve, eventually):
    """Views on many threads run turns, stream them and stop each other's."""
    server = ("gunicorn", "django_site", "--bind=fd://{fd}", "--threads=4", "--no-control-socket")
    process, client = serve("-m", *server)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: client.get("/ask").json()["text"], range(20))
        assert list(answers) == ["rested"] * 20
    assert client.get("/stream/nap").text.split()[-1] == "TurnFinished"

    with client.stream("GET", "/stream/hang") as response:
        lines = response.iter_lines()
        assert "CustomEvent" in lines
        client.get("/stop").raise_for_status()
        assert list(lines)[-1] == "TurnFinished"
    assert client.get("/state").json() == {"cleaned": ["button"], "left": []}

    with client.stream("GET", "/chatter") as response:
        assert "hanging" in response.iter_lines()
    eventually(lambda: (now := client.get("/state").json())["cleaned"][1:] and not now["left"])
    assert "Traceback" not in process.log.read_text()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_celery(pool, start):
    """Tasks run and stop turns. A soft time limit is raised only once the tool has cleaned up."""
    options = ("--concurrency=2", "--without-mingle", "--without-gossip", "--without-heartbeat")
    worker = start("-m", "celery", "-A", "celery_tasks", "worker", f"--pool={pool}", *options)
    tasks = [("ask", "rested")] * 4 + [("stream", ["stopped", "enough"])]
    if pool == "prefork":  # threads have no time limits
        tasks.append(("overrun", ["cancelled", []]))
    client = [sys.executable, "celery_tasks.py", *(name for name, _ in tasks)]
    assert json.loads(subprocess.check_output(client)) == [result for _, result in tasks]
    worker.terminate()
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.log.read_text()


@pytest.mark.parametrize("loading", [[], ["--preload"]], ids=["after_patching", "before_patching"])
def test_gunicorn_with_gevent(loading, serve):
    """Each sync call says at once what to do, and the worker goes on serving."""
    server = ("gunicorn", "django_site", "--bind=fd://{fd}", "--no-control-socket")
    _, client = serve("-m", *server, "--worker-class=gevent", *loading)
    for _ in range(2):
        assert ["--worker-class gthread" in each for each in client.get("/refusals").json()] == [
            True,
            True,
        ]


def test_celery_with_gevent(start, monkeypatch):
    """The same goes for a task."""
    monkeypatch.setenv("HOST_IS_PATCHED", "1")
    options = ("--concurrency=2", "--without-mingle", "--without-gossip", "--without-heartbeat")
    start("-m", "celery", "-A", "celery_tasks", "worker", "--pool=gevent", *options)
    client = [sys.executable, "celery_tasks.py", "refusals", "refusals"]
    answers = json.loads(subprocess.check_output(client))
    assert ["--pool threads" in each for answer in answers for each in answer] == [True] * 4
