"""Tool calls put together from fragments, whose index and id servers fill in carelessly."""

import attrs

from ..._values.messages import parse_arguments
from ..draft import Draft, utf8_slices
from ..format import arguments_text
from ..reply import ReplyBuffer
from .shapes import CallFragment, Function

# Asking whether a call's arguments are whole parses them; a bound keeps the stream linear.
_MAX_PROBES = 16
_MAX_NAME = 1024


@attrs.define
class _Call:
    draft: Draft
    given_id: str
    probes: int = 0

    def is_whole(self) -> bool:
        self.probes += 1
        return self.probes <= _MAX_PROBES and parse_arguments(self.draft.text) is not None


class CallAssembler:
    """Finds the call that each fragment continues, or starts one."""

    def __init__(self, reply: ReplyBuffer) -> None:
        self._reply = reply
        self._by_id: dict[tuple[int | None, str], _Call] = {}
        self._by_index: dict[int | None, _Call] = {}  # under None is the latest of all

    def read(self, fragment: CallFragment, *, is_whole: bool = False) -> None:
        function = fragment.function or Function()
        index, given_id, name = fragment.index, str(fragment.id or ""), function.name or ""
        arguments = arguments_text(function.arguments)

        call = self._by_id.get((index, given_id)) or self._by_index.get(index)
        if call is None or is_whole or _starts_another(call, given_id, name, arguments):
            if not (given_id or name or arguments or fragment.extra_content):
                return
            call = self._start(index, given_id, name)
        elif name and name != call.draft.name:
            self._reply.charge(len(name))
            so_far = call.draft.name
            call.draft.name = (name if name.startswith(so_far) else so_far + name)[:_MAX_NAME]
        elif name and len(arguments) > 1 and _is_resent(call, arguments):
            arguments = ""
        if fragment.extra_content:  # Gemini's thought signature
            call.draft.keep({"extra_content": fragment.extra_content})
        if arguments:
            call.draft.append(arguments)

    def _start(self, index: int | None, given_id: str, name: str) -> _Call:
        call = _Call(self._reply.start_call(name, id=given_id), given_id)
        self._by_index[index] = self._by_index[None] = call
        if given_id:
            self._by_id[index, given_id] = self._by_id[None, given_id] = call
        return call


def _is_resent(call: _Call, arguments: str) -> bool:
    """Whether this is the finished call over again, as some servers send it last."""
    same_size = len(call.draft) == sum(map(len, utf8_slices(arguments)))
    return same_size and arguments == call.draft.text and call.is_whole()


def _starts_another(call: _Call, given_id: str, name: str, arguments: str) -> bool:
    if not (name and call.draft.name):
        return False
    opens_object = arguments.lstrip().startswith("{")
    is_renamed = name != call.draft.name
    if given_id and call.given_id and given_id != call.given_id:
        return is_renamed or opens_object or not arguments
    if given_id and not is_renamed and _is_resent(call, arguments):
        return False
    return (is_renamed or opens_object) and len(call.draft) > 0 and call.is_whole()
