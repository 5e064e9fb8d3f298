"""Every command's flags. The commands' own modules load only when they run."""

import argparse
import functools
from collections.abc import Callable

from .._values.errors import AgentloopError, ModelError

_STORES = "a path, sqlite:///PATH or postgresql://..."
MODEL_FLAGS = "Here, api_key= is --api-key-env and base_url= is --base-url."


def advice_for(error: AgentloopError) -> str:
    """The library's advice names keywords; a user of the command has flags and variables."""
    if isinstance(error, ModelError) and error.kind in ("auth", "network", "not_found"):
        return f"{error.next_action} {MODEL_FLAGS}".lstrip()
    if error.code == "temporal_unavailable":
        return f"{error.next_action} Here, TEMPORAL_API_KEY and TEMPORAL_TLS* set the connection."
    return error.next_action


def make_parser() -> argparse.ArgumentParser:
    # A script that shortened a flag would break when a later one began the same way.
    parser = argparse.ArgumentParser(
        allow_abbrev=False, prog="agentloop", description="An LLM agent loop on Trio."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    add_command = functools.partial(commands.add_parser, allow_abbrev=False)
    run = add_command(
        "run",
        help="answer one prompt",
        usage="%(prog)s [options] [module:agent] [PROMPT] [-]",
        description="Answer one prompt: the answer on stdout, tool activity on stderr.",
        epilog="Exit codes: 0 answered, 1 failed, 2 bad setting, 3 paused, 4 cut off or refused.",
    )
    run.add_argument(
        "words",
        nargs="*",
        metavar="module:agent PROMPT",
        help="the agent, unless --model is enough; the prompt is read from stdin if absent or -",
    )
    _add_agent_options(run)
    run.add_argument("--json", action="store_true", help="print each event as a line of JSON")
    chat = add_command(
        "chat",
        help="hold a conversation",
        description="Hold a conversation. Ctrl-C stops a turn, and Ctrl-D leaves.",
    )
    chat.add_argument("target", nargs="?", metavar="module:agent", help="or use --model")
    _add_agent_options(chat)
    chat.add_argument(
        "--history-file", metavar="FILE", help="keep typed prompts here, for later chats to recall"
    )
    acp = add_command("acp", help="serve an agent to an editor, over ACP on stdio")
    acp.add_argument(
        "target", nargs="?", metavar="module:agent", help="or a function of the project's folder"
    )
    _add_agent_options(acp)
    acp.add_argument("--store", metavar="URL", help=f"{_STORES} (default: in your data folder)")
    _add_store_commands(add_command)
    demo = add_command(
        "demo",
        help="run two turns side by side and stop one",
        description="Run two turns side by side, with real tools on temporary files, and stop one "
        "midway. Without --model the model is scripted, and needs no key and no network.",
    )
    _add_model_options(demo)
    return parser


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a real model: PROVIDER:NAME, or with --base-url the name on that server"
    )
    parser.add_argument(
        "--base-url", metavar="URL", help="an OpenAI-compatible API, usually ending in /v1"
    )
    parser.add_argument(
        "--api-key-env", metavar="NAME", help="the environment variable that holds the key"
    )


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is unknown; use one such as cp1251") from None
    return name


def _add_loop_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runs-on",
        choices=["trio", "asyncio"],
        metavar="LOOP",
        default="trio",
        help="trio or asyncio: where your async tools and hooks run (default: %(default)s)",
    )


def _add_agent_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    _add_loop_option(parser)
    parser.add_argument("--instructions", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--mcp-config",
        metavar="FILE",
        action="append",
        default=[],
        help="add the tools of the servers in an mcpServers file; may be repeated",
    )
    parser.add_argument(
        "--encoding", metavar="NAME", type=_text_encoding, help="of input with no byte order mark"
    )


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


def _name(text: str) -> str:
    """An unset shell variable must not pass for a flag that was left out."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty; give it a value, or leave it out")
    if not text.isprintable() or "://" in text:
        raise argparse.ArgumentTypeError("give it printable text, and not a URL")
    return text


def _add_store_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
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
    _add_loop_option(service)
    add = service.add_argument
    add("target", metavar="module:agent", help="or path/to/file.py:agent")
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
        add(flag, type=_name, metavar=metavar, help=meaning)
