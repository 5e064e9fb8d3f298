"""A thread's stored messages as UIMessages.

To `useChat` all that follows a prompt is one message, however often it paused for answers. It goes
by the id of the first of its turns.
"""

import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence

from ..._threads import records
from ..._threads.records import Json
from ..._threads.turns import ThreadTurns
from ..._values import json
from ..._values.messages import (
    AssistantMessage,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    text_of,
)
from ..._values.pausing import PendingCall
from ...store import StoredMessage, TurnRecord
from .._pages import cursor_after, read_limit, read_position, state_of
from .translator import (
    call_part,
    content_parts,
    hosted_part,
    metadata_of,
    pending_part,
    result_fields,
    source_parts,
    with_pending,
)


def reply_id(first: TurnRecord) -> str:
    """Answers come inside this message, so its id names the branch, and its calls' ids need not."""
    return records.branch_of(first) + first.id


def _only_answers(record: TurnRecord) -> bool:
    notes = records.notes_of(record)
    return bool(notes["calls"]) and notes["message_id"] is None


async def turns_up_to(turns: ThreadTurns, last: TurnRecord) -> list[TurnRecord]:
    reply = [last]
    while _only_answers(reply[0]) and (earlier := await turns.before(reply[0])):
        reply.insert(0, earlier)
    return reply


async def _turns_around(turns: ThreadTurns, record: TurnRecord) -> list[TurnRecord]:
    reply = await turns_up_to(turns, record)
    while (later := await turns.numbered(record.number + 1)) and (
        later.is_undone or _only_answers(later)
    ):
        record = later
        if not later.is_undone:
            reply.append(later)
    return reply


def _parts_of(message: AssistantMessage, position: int) -> Iterator[Json]:
    for index, call in enumerate(message.hosted_calls):
        yield hosted_part(f"{position}-{index}", call.name, call.arguments)
    # Claude starts a part at each citation, even in mid-sentence. The stream shows them as one.
    for is_text, parts in itertools.groupby(message.content, lambda x: isinstance(x, TextPart)):
        for part in [TextPart(text_of(list(parts), ""))] if is_text else parts:
            if isinstance(part, ToolCall):
                yield call_part(part.id, part.name, part.arguments)
            elif isinstance(part, TextPart | ReasoningPart) and part.text:
                kind = "text" if is_text else "reasoning"
                yield {"type": kind, "text": part.text, "state": "done"}
    yield from source_parts(message.citations)


class _Reply:
    """One assistant message, built from the rows that its turns wrote."""

    def __init__(self, turns: Sequence[TurnRecord]) -> None:
        self.turn_ids = [record.id for record in turns]
        self._id = reply_id(turns[0])
        self._end = turns[-1].outcome
        self._finish_reason = "stop"
        self._parts: list[Json] = []
        self._step: list[Json] = []
        self._steers: list[Json] = []  # they open the next step, as in the stream
        self._calls: dict[str, Json] = {}  # the newest part with each id
        self._stand_ins: dict[str, ToolResultMessage] = {}  # of the calls with no outcome yet

    def add(self, row: StoredMessage) -> None:
        message = row.message
        if isinstance(message, AssistantMessage):
            self._parts += [*self._step, {"type": "step-start"}]
            self._step, self._steers = self._steers, []
            self._finish_reason = message.finish_reason
            self._step += _parts_of(message, row.position)
            self._calls |= {x["toolCallId"]: x for x in self._step if "toolCallId" in x}
        elif isinstance(message, ToolResultMessage):
            if message.is_background:
                self._stand_ins[message.call_id] = message
            else:
                self._add_result(message)
        elif message.source == "notice":
            self._add_notice(message)
            return
        elif message.source == "steer":
            said = {"id": records.id_at(row.position), "parts": content_parts(message.content)}
            self._steers.append({"type": "steering-message", **said})
        self.add_approved(message)

    def add_approved(self, message: Message) -> None:
        # Until a background call ends, "interrupted" is only what a crash would leave.
        is_running = self._end is None and getattr(message, "call_id", None) in self._stand_ins
        for call, result in records.approved_in(message):
            if (part := self._calls.get(call.id)) is None:
                self._step.append(part := self._calls.setdefault(call.id, {}))
            part.clear()
            part |= call_part(call.id, call.name, call.arguments)
            if result and not (is_running and result.status == "interrupted"):
                self._add_result(result)

    def _add_result(self, result: ToolResultMessage) -> None:
        if part := self._calls.get(result.call_id):
            part |= result_fields(result.call_id, result.status, result.content)

    def _add_notice(self, notice: UserMessage) -> None:
        if notice.call_id in self._stand_ins:
            if notice.status:
                self._add_result(records.outcome_of(self._stand_ins.pop(notice.call_id), notice))
            self.add_approved(notice)

    def cut_off(self, but: Container[str]) -> None:
        """End the background calls of which no more will be heard."""
        for call_id, stand_in in self._stand_ins.items():
            if call_id not in but:
                self._add_result(records.outcome_of(stand_in, None))

    async def finish(self, turns: ThreadTurns, latest: TurnRecord | None, after: int) -> list[Json]:
        """Its messages. A call that was answered along with a prompt ends after that prompt."""
        store, conversation = turns.store, turns.thread.conversation_id
        for notice in await records.read_notices(store, conversation, after, self._stand_ins):
            self._add_notice(notice)
        if self._end is not None:
            resumed = records.notes_of(latest)["calls"] if latest and not latest.outcome else ()
            self.cut_off(but=[*resumed, *(call.id for call in records.pending_of(latest))])
        return self._messages(latest)

    def ended_within_turn(self, after: int) -> list[Json]:
        """Its messages, if its own turn holds a later prompt, as an import does."""
        self._id, self._end = f"{self._id}-{after}", None
        self.cut_off(but=())
        return self._messages(None)

    def parts(self, pending: Sequence[PendingCall]) -> list[Json]:
        # A call that paused in the background may be in an earlier step.
        ids = self._calls.keys() - {part.get("toolCallId") for part in self._step}
        earlier = {call.id: pending_part(call) for call in pending if call.id in ids}
        parts = [earlier.get(part.get("toolCallId", ""), part) for part in self._parts]
        rest = [call for call in pending if call.id not in earlier]
        return [*parts, *with_pending(self._step, rest), *self._steers]

    def _messages(self, latest: TurnRecord | None) -> list[Json]:
        is_latest = latest is not None and latest.id == self.turn_ids[-1]
        parts = self.parts(records.pending_of(latest) if is_latest else ())
        # With no parts, only a stop or a failure is worth showing: an edit dropped any other reply.
        if not (parts or (self._end and self._end.status in ("stopped", "failed"))):
            return []
        ending = {"metadata": metadata_of(self._end, self._finish_reason)} if self._end else {}
        return [{"id": self._id, "role": "assistant", "parts": parts, **ending}]


async def read_parts_before(turns: ThreadTurns, earlier: Sequence[TurnRecord]) -> list[Json]:
    """The message as these turns left it. Their journals may be pruned, so it is not from those."""
    reply, is_in_step = _Reply(earlier), False
    async with contextlib.aclosing(
        records.read_rows(turns.store, turns.thread.conversation_id)
    ) as rows:
        async for row in rows:
            if row.turn_id in reply.turn_ids:
                reply.add(row)
                is_in_step = True
            elif is_in_step := is_in_step and isinstance(row.message, ToolResultMessage):
                reply.add_approved(row.message)  # a later turn's result has taken them over
    pending = records.pending_of(earlier[-1])
    reply.cut_off(but=[call.id for call in pending])
    return reply.parts(pending)


async def read_page(turns: ThreadTurns, query: Mapping[str, str]) -> Json:
    limit = read_limit(query, 100)
    latest = await turns.latest()
    while True:
        standing = await turns.standing(latest)
        page = await _read_messages(turns, standing, read_position(query, standing), limit)
        state, latest = state_of(latest, standing), await turns.latest()
        if state["version"] == state_of(latest, None)["version"]:
            return page | state  # else a turn began or ended meanwhile


async def _read_messages(
    turns: ThreadTurns, latest: TurnRecord | None, after: int, limit: int
) -> Json:
    """A page ends only before a prompt, so that no assistant message is split."""
    messages: list[Json] = []
    reply: _Reply | None = None
    size, conversation = 0, turns.thread.conversation_id

    def show(more: Sequence[Json]) -> None:
        nonlocal size
        messages.extend(more)
        size += len(json.dumps(more))

    async with contextlib.aclosing(records.read_rows(turns.store, conversation, after)) as rows:
        async for row in rows:
            message, before, after = row.message, after, row.position
            if isinstance(message, UserMessage) and message.source in ("context", "notice"):
                if reply:  # whichever turn wrote it, it begins no message
                    reply.add(row)
                continue
            is_prompt = isinstance(message, UserMessage) and message.source == "prompt"
            # A result stays with its call, though a later prompt's turn may have written it.
            is_own = reply and (
                row.turn_id in reply.turn_ids or isinstance(message, ToolResultMessage)
            )
            if is_prompt or not is_own:
                if reply and row.turn_id in reply.turn_ids:
                    show(reply.ended_within_turn(before))
                elif reply:
                    # A turn that failed with nothing to show gives way to the next try.
                    ended = await reply.finish(turns, latest, before)
                    show([x for x in ended if is_prompt or x["parts"]])
                if is_prompt and (len(messages) >= limit or size >= records.PAGE_BYTES):
                    cursor = cursor_after(row.position - 1, latest)
                    return {"messages": messages, "nextCursor": cursor}
                if (author := await turns.store.get_turn(row.turn_id)) is None:
                    return {"messages": [], "nextCursor": None}  # the thread was just deleted
                reply = _Reply(await _turns_around(turns, author))
                if is_prompt and isinstance(message, UserMessage):
                    said = {"role": "user", "parts": content_parts(message.content)}
                    show([{"id": records.id_of(message, row.position, author), **said}])
            if reply:
                reply.add(row)
    show(await reply.finish(turns, latest, after) if reply else ())
    return {"messages": messages, "nextCursor": None}
