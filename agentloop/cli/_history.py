"""`agentloop history`: a conversation's messages, or the conversations, a page at a time."""

import argparse
import io
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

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
from ._terminal import printable, printable_json

_Row = TypeVar("_Row")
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
        if options.conversation is None:
            await _print_conversations(store, options)
        else:
            await _print_messages(store, options)


async def _print_conversations(store: Store, options: argparse.Namespace) -> None:
    async def read(after: str, limit: int) -> Sequence[str]:
        return await store.read_conversations(after=after, limit=limit)

    def describe(name: str) -> str:
        if options.json:
            return printable_json(json.dumps({"conversation_id": name}).decode())
        return printable(name)

    await _print_pages(read, describe, str, options.cursor or "", options)


async def _print_messages(store: Store, options: argparse.Namespace) -> None:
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

    async def read(_after: int, limit: int) -> Sequence[StoredMessage]:
        return await pages.read(limit)  # it keeps its own place, and notices an edit

    describe = _as_json if options.json else _as_row
    await _print_pages(read, describe, lambda row: row.position, int(cursor), options)


async def _print_pages(
    read: Callable[[Any, int], Awaitable[Sequence[_Row]]],
    describe: Callable[[_Row], str],
    cursor_of: Callable[[_Row], object],
    cursor: object,
    options: argparse.Namespace,
) -> None:
    left = sys.maxsize if options.limit is None else options.limit
    while left:
        page = await read(cursor, min(left, options.page_size))
        if not page:
            return
        print("\n".join(map(describe, page)), flush=True)
        cursor, left = cursor_of(page[-1]), left - len(page)
    if await read(cursor, 1):
        flag = printable(shlex.quote(f"--cursor={cursor}"))
        print(f"There is more. Go on with {flag}", file=sys.stderr)


def _as_json(row: StoredMessage) -> str:
    (message,) = json.loads(dump_messages([row.message]))["messages"]
    plain = {"position": row.position, "turn_id": row.turn_id, "message": message}
    return printable_json(json.dumps(plain).decode())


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
