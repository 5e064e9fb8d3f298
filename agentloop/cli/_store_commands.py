"""The flags of the commands that use a store. Their own modules load only when they run."""

import argparse
from collections.abc import Callable

from ._options import add_loop_option

_STORES = "a path, sqlite:///PATH or postgresql://..."


def _between(kind: type[float], low: int, high: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (number := kind(text)) <= high:
                return number
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {low} to {high:,}")

    return parse


def _not_blank(text: str) -> str:
    """An unset shell variable must not pass for a flag that was left out."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty; give it a value, or leave it out")
    return text


def add_store_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    _add_serve_flags(add_parser("serve", help="serve an agent to web clients, over AG-UI"))
    _add_worker_flags(add_parser("worker", help="run an agent's turns from a Temporal task queue"))
    history = add_parser("history", help="print a conversation, or list the conversations")
    history.add_argument("conversation", nargs="?", metavar="CONVERSATION")
    show = add_parser("show", help="draw a timeline of a turn's steps and tools")
    show.add_argument("turn", metavar="TURN", help="a turn's id, as history prints it")
    for reader in (history, show):
        reader.add_argument("--store", required=True, metavar="URL", help=_STORES)
    add = history.add_argument
    add("--limit", type=_between(int, 1, 10**12), metavar="N", help="print at most N rows")
    add(
        "--page-size",
        type=_between(int, 1, 1000),
        default=100,
        metavar="N",
        help="rows read at a time (default: %(default)s)",
    )
    add("--cursor", help="go on after this position, or in a list after this conversation")
    add("--json", action="store_true", help="print each row as a line of JSON")


def _add_serve_flags(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument
    add("target", metavar="module:agent", help="or path/to/file.py:agent")
    add(
        "--port",
        type=_between(int, 0, 65535),
        default=8000,
        metavar="N",
        help="0 takes any free port (default: %(default)s)",
    )
    add("--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)")
    add("--store", metavar="URL", help=f"{_STORES} (default: a temporary store)")
    add(
        "--token-env",
        metavar="NAME",
        help="the variable that holds the bearer token (default: AGENTLOOP_TOKEN)",
    )
    _add_service_flags(serve, "run the turns on the workers of this Temporal server")
    add(
        "--allow-origin",
        action="extend",
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may call the server, such as http://localhost:5173",
    )
    add("--allow-edits", action="store_true", help="let clients edit messages and regenerate")


def _add_worker_flags(worker: argparse.ArgumentParser) -> None:
    add = worker.add_argument
    add("target", metavar="module:agent", help="or path/to/file.py:agent")
    add("--store", required=True, metavar="URL", help=_STORES)
    add("--deps", metavar="module:function", help="makes the deps from a turn's metadata")
    add(
        "--max-turns",
        type=_between(int, 1, 10**6),
        default=100,
        metavar="N",
        help="turns that run at once (default: %(default)s)",
    )
    _add_service_flags(worker, "Temporal's address (default: TEMPORAL_ADDRESS, or localhost:7233)")


def _add_service_flags(service: argparse.ArgumentParser, temporal_help: str) -> None:
    add_loop_option(service)
    add = service.add_argument
    add(
        "--grace",
        type=_between(float, 0, 86400),
        default=20,
        metavar="SECONDS",
        help="how long running turns may go on after SIGTERM (default: %(default)s)",
    )
    for flag, metavar, meaning in [
        ("--temporal", "HOST:PORT", temporal_help),
        ("--task-queue", "NAME", "names the workers (default: agentloop)"),
        ("--namespace", "NAME", "Temporal's (default: TEMPORAL_NAMESPACE, or default)"),
    ]:
        add(flag, type=_not_blank, metavar=metavar, help=meaning)
