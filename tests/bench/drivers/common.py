"""What the drivers share. A driver imports this first, and prints its figures as a line of JSON.

It supplies `build(base_url, model, tools)`, which returns an async `turn()`. That streams one whole
turn, reads every event and returns the number of text deltas. The peers' environments have neither
agentloop nor Trio, and no driver may pay for another's event loop, so those imports are local.
"""

import prelude  # isort: skip

import argparse
import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import time
from collections import namedtuple


class Workload(
    namedtuple(
        "Workload",
        "turns steps width deltas pace_ms tools result_bytes tls call_ms",
        defaults=(1, 2, False, 0),
    )
):
    @property
    def model(self):
        """The model's name, which is the server's script."""
        reply = f"s{self.steps}-w{self.width}-d{self.deltas}-p{self.pace_ms}"
        return f"bench-{reply}-t{self.tools}-r{self.result_bytes}-c{self.call_ms}"

    def shrunk(self, factor):
        return Workload(*(-(-size // factor) for size in self[:4]), *self[4:])

    def warm_up(self):
        steps = min(self.steps, 1)
        return self._replace(turns=1, steps=steps, width=1, deltas=5, pace_ms=0, call_ms=0)


WORKLOADS = {
    "cold": Workload(1, 1, 1, 5, 0),
    "burst": Workload(1, 0, 1, 20_000, 0),
    "paced": Workload(1, 0, 1, 500, 4),
    "steps50": Workload(1, 50, 1, 5, 0),
    "steps200": Workload(1, 200, 1, 5, 0),
    "wide200": Workload(1, 1, 200, 5, 0),
    "many200": Workload(200, 2, 1, 50, 20),
    "many500": Workload(500, 2, 1, 50, 20),
    "many2000": Workload(2000, 2, 1, 50, 20),
    "tls500": Workload(500, 2, 1, 50, 20, tls=True),
    "long100": Workload(1, 100, 1, 5, 0, tools=30, result_bytes=8192),
    "early": Workload(1, 1, 3, 5, 0, call_ms=500),
}
EARLY_SECONDS = (1, 0.1, 0.1)  # that each call of `early` takes
OPEN_FILES = 8192
# With quotes and a line break, which a request's JSON has to escape.
RECORD = 'Order "A-1042" left the warehouse on Tuesday and is due at the depot by noon.\n'
calls = 0


async def work(x: int) -> str:
    """Do nothing with a number."""
    global calls
    calls += 1
    return "ok"


def tool_name(number):
    return f"work{number or ''}"


def make_search_tool(number, result_bytes):
    records = RECORD * (result_bytes // len(RECORD) + 1)

    async def search(x: int, query: str = "", limit: int = 10) -> str:
        """Search one table of records, and give those that match as lines of text.

        Args:
            x: The number of the account whose records to search.
            query: Words that each record must hold.
            limit: The most records to give.
        """
        await work(x)
        return f"{x}\n{records}"[:result_bytes]  # no two results are alike

    search.__name__ = search.__qualname__ = tool_name(number)
    return search


def make_slow_tool(gather):
    sleep = __import__("trio" if gather is gather_trio else "asyncio").sleep

    async def look_up(x: int) -> str:
        """Take a while, and change nothing."""
        await sleep(EARLY_SECONDS[x % 1000])  # the call's place in its reply
        return await work(x)

    look_up.__name__ = look_up.__qualname__ = tool_name(0)
    return look_up


def make_tools(load, gather):
    if load.call_ms:
        return [make_slow_tool(gather)]
    if load.tools == 1:
        return [work]
    return [make_search_tool(number, load.result_bytes) for number in range(load.tools)]


def make_parser(workloads=WORKLOADS):
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--port", type=int, help="a running server.py's; by default, start one")
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    parser.add_argument("--profile", metavar="FILE", help="save a cProfile of the measured part")
    return parser


def raise_open_file_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < OPEN_FILES:
        sys.exit(f"The benchmark needs {OPEN_FILES} open files. Raise `ulimit -Hn` from {hard}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, OPEN_FILES), hard))


@contextlib.contextmanager
def serving(port=None):
    """Gives the model server's port. Starts the server, unless `port` names a running one."""
    raise_open_file_limit()
    if port:
        yield port
        return
    script = os.path.join(os.path.dirname(__file__), "server.py")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.terminate()


@contextlib.contextmanager
def profiling(path):
    if not path:
        yield
        return
    import cProfile

    with cProfile.Profile() as profile:
        yield
    profile.dump_stats(path)


def base_url(port):
    return f"http://127.0.0.1:{port}/v1"


def ask_server(port, path):
    with socket.create_connection(("127.0.0.1", port)) as sock, sock.makefile("rb") as reply:
        sock.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        return json.loads(reply.read().partition(b"\r\n\r\n")[2])


def take_request_count(port):
    """The number of model requests since the last time that this was asked."""
    return ask_server(port, "/requests")


@contextlib.contextmanager
def trusting_tls(port):
    """Gives the server's https URL, and has every library in this process trust its authority."""
    import tempfile

    listener = ask_server(port, "/tls")
    with tempfile.NamedTemporaryFile("w", suffix=".pem") as authority:
        authority.write(listener["authority"])
        authority.flush()
        os.environ["SSL_CERT_FILE"] = authority.name
        yield f"https://127.0.0.1:{listener['port']}/v1"


def memory_kib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def reset_peak_memory():
    with open("/proc/self/clear_refs", "w") as refs:
        refs.write("5")
    return memory_kib("VmRSS")


def uncompiled_modules():
    """The loaded modules that have no bytecode on disk, and so would slow the next import."""
    caches = {
        name: getattr(module, "__dict__", {}).get("__cached__")
        for name, module in list(sys.modules.items())
    }
    return [name for name, path in caches.items() if path and not os.path.exists(path)]


def expect(what, actual, expected):
    if actual != expected:
        raise AssertionError(f"{what}: got {actual}, expected {expected}")


async def gather_asyncio(turn, count):
    import asyncio

    return sum(await asyncio.gather(*(turn() for _ in range(count))))


async def gather_trio(turn, count):
    import trio

    seen = []

    async def one():
        seen.append(await turn())

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(one)
    return sum(seen)


async def measure(build, gather, port, options):
    load = WORKLOADS[options.workload].shrunk(options.shrink)
    with trusting_tls(port) if load.tls else contextlib.nullcontext(base_url(port)) as url:

        def build_for(each):
            return build(url, each.model, make_tools(each, gather))

        return await time_turns(build_for, gather, load, port, options)


async def time_turns(build, gather, load, port, options):
    global calls
    # One small turn pays for lazy imports and schema caches. For `cold` it is the measurement.
    first = load if options.workload == "cold" else load.warm_up()
    take_request_count(port)
    seen = await build(first)()
    figures = {"cpu_s": time.process_time() - prelude.STARTED}
    if options.workload == "cold":
        figures["uncompiled"] = uncompiled_modules()
    else:
        turn = build(load)
        calls = 0
        take_request_count(port)
        memory = reset_peak_memory()
        with profiling(options.profile):
            cpu, wall = time.process_time(), time.perf_counter()
            seen = await gather(turn, load.turns)
            figures = {"cpu_s": time.process_time() - cpu, "wall_s": time.perf_counter() - wall}
        figures["kib_per_turn"] = (memory_kib("VmHWM") - memory) / load.turns
    expect("deltas", seen, load.turns * load.deltas)
    expect("tool calls", calls, load.turns * load.steps * load.width)
    expect("requests", take_request_count(port), load.turns * (load.steps + 1))
    return figures | {
        "cpu_ms_per_turn": figures["cpu_s"] * 1e3 / load.turns,
        "cpu_us_per_delta": figures["cpu_s"] * 1e6 / seen,
    }


def report(figures):
    print(json.dumps(figures | {"python": sys.version.split()[0]}), flush=True)


def run_on_asyncio(build):
    import asyncio

    options = make_parser().parse_args()
    with serving(options.port) as port:
        report(asyncio.run(measure(build, gather_asyncio, port, options)))
