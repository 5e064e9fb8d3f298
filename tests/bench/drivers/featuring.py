"""Times a library's features. Reads lines of `[feature, uses, host]`, and answers each in ms."""

import common  # isort: skip

import contextlib
import gc
import http.client
import importlib
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import features


def tell_server(port, replies):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/play", json.dumps(replies).encode())
        return json.load(connection.getresponse())


def children_seconds():
    """The CPU time of child processes, ended or live, since code mode runs in one."""
    spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                spent += time.clock_gettime(~int(stat.parent.name) << 3 | 2)  # its CPU clock
    return spent


def measure(library, port, feature, n, host):
    with tempfile.TemporaryDirectory() as folder:
        entry = library.features(common.base_url(port), n, Path(folder)).get(feature)
        if entry is None:
            return None
        build, *calls = entry if isinstance(entry, tuple) else (entry,)
        if feature == "skills":
            features.write_skills(n, Path(folder))
        agent, spent = build(), []

        @contextlib.contextmanager
        def timed():
            children, start = children_seconds(), time.process_time()
            yield
            spent.append(time.process_time() - start + children_seconds() - children)

        tell_server(port, features.play(feature, n, calls))
        features.counts.clear()
        gc.collect()
        gc.freeze()  # so that no run pays for walking what earlier ones left
        left = library.HOSTS[host](agent, timed)
    unplayed, request = tell_server(port, [])
    common.expect("replies left", unplayed, 0)
    features.check(feature, n, request, str(left))
    return spent[0] * 1000


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    library = importlib.import_module(f"features.in_{sys.argv[1]}")
    for line in sys.stdin:
        try:
            answer = measure(library, int(sys.argv[2]), *json.loads(line))
        except Exception as error:  # fails this feature's test, and leaves the others to run
            answer = repr(error)
        print(json.dumps(answer), file=answers, flush=True)
