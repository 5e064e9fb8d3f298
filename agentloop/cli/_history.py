"""`agentloop history`: a conversation's messages, or the conversations, a page at a time."""

import argparse
import io
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence

import trio

from .. import AssistantMessage, FilePart, ImagePart, Message, TextPart, ToolCall, ToolResultMessage
from .._values import json
from .._values.errors import ConfigError, StoreError
from .._values.history import waiting_calls
from .._values.notices import is_mark, is_notice
from .._values.serial import dump_messages
from ..store import Store, StoredMessage, open_store
from ..store._paging import Pages
from ..store._store import recorder_of
from ._input import decode_argument
from ._narration import as_json, sources_in
from ._terminal import printable

_Rows = list[tuple[object, str]]  # each row's cursor and text
_ReadRows = Callable[[int], Awaitable[_Rows]]
_MAX_POSITION_DIGITS = 18  # fits a database's 64-bit integer


def run(options: argparse.Namespace) -> int:
    if options.conversation is not None:
        options.conversation = decode_argument(options.conversation)
    if options.json and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale
    trio.run(_print_history, options)
    return 0


async def _print_history(options: argparse.Namespace) -> None:
    async with open_store(options.store, create=False) as store:
        is_list = options.conversation is None
        read = _conversations(store, options) if is_list else await _messages(store, options)
        left = options.limit or sys.maxsize
        while left and (rows := await read(min(left, options.page_size))):
            print("\n".join(text for _, text in rows), flush=True)
            left -= len(rows)
        if not left and await read(1):
            flag = printable(shlex.quote(f"--cursor={rows[-1][0]}"))
            print(f"There is more. Go on with {flag}", file=sys.stderr)


def _conversations(store: Store, options: argparse.Namespace) -> _ReadRows:
    after = options.cursor or ""

    async def read(limit: int) -> _Rows:
        nonlocal after
        names = await store.read_conversations(after=after, limit=limit)
        after = names[-1] if names else after
        if options.json:
            return [(name, as_json({"conversation_id": name})) for name in names]
        return [(name, printable(name)) for name in names]

    return read


async def _messages(store: Store, options: argparse.Namespace) -> _ReadRows:
    cursor = options.cursor or "0"
    if not cursor.isdecimal() or len(cursor) > _MAX_POSITION_DIGITS:
        raise ConfigError(
            f"--cursor {cursor} is not the position of a message.",
            next_action="Set --cursor to the number that begins the last row you saw.",
        )
    if await store.latest_turn(options.conversation) is None:
        raise StoreError(
            f"The store has no conversation {options.conversation!r}.",
            code="unknown_conversation",
            next_action="Leave out the conversation to list those that it has.",
        )
    pages = Pages(recorder_of(store).database, options.conversation, int(cursor))
    describe = _as_json if options.json else _as_row

    async def read(limit: int) -> _Rows:
        return [(row.position, describe(row)) for row in await pages.read(limit)]

    return read


def _as_json(row: StoredMessage) -> str:
    (message,) = json.loads(dump_messages([row.message]))["messages"]
    return as_json({"position": row.position, "turn_id": row.turn_id, "message": message})


def _as_row(row: StoredMessage) -> str:
    message = row.message
    role = {AssistantMessage: "assistant", ToolResultMessage: "tool"}.get(type(message), "user")
    role = "notice" if is_notice(message) else role
    return printable(f"{row.position:<4} {row.turn_id}  {role:<9}  {' '.join(_pieces(message))}")


def _describe_call(call: ToolCall) -> str:
    return " ".join([f"{call.name}({call.arguments_json})", *_paused_at(call.subagent_history)])


def _paused_at(history: Sequence[Message] | None) -> Iterator[str]:
    if inner := " ".join(map(_describe_call, waiting_calls(history or ()))):
        yield f"[paused at {inner}]"


def _pieces(message: Message) -> Iterator[str]:
    if isinstance(message, ToolResultMessage):
        yield f"{message.name} [{'background' if message.is_background else message.status}]"
    elif is_notice(message) and is_mark(message):
        yield f"[call {message.call_id}]"
        yield from _paused_at(message.subagent_history)
    elif isinstance(message, AssistantMessage):
        yield from (f"[{x.name} {as_json(x.arguments)}]" for x in message.hosted_calls)
    for part in message.content:
        match part:
            case TextPart():
                yield part.text
            case ToolCall():
                yield _describe_call(part)
            case ImagePart() | FilePart():
                yield f"[{part.media_type}, {len(part.data):,} bytes]"
    if isinstance(message, AssistantMessage):
        yield from (f"[source: {line}]" for line in sources_in(message.citations).values())
        if message.finish_reason in ("interrupted", "length"):
            yield "[cut short]"
