"""Which calls must wait for the caller, and what the caller's answers do to them."""

from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import attrs
import trio

from .._hosts.crossings import resolve
from .._tools.context import ToolContext, forbid_events
from .._tools.final import FinalResult
from .._tools.results import form_of, to_content, uncut
from .._tools.tools import Tool, binder_of, can_pause, read_arguments, subagent_of
from .._values.errors import ConfigError, ToolError
from .._values.groups import lone_errors
from .._values.history import DENIED, unfinished, waiting_calls
from .._values.log import logger
from .._values.messages import ToolCall, ToolResultMessage, parse_arguments
from .._values.pausing import Answer, Approve, Deny, PendingKind, Provide, nested_id, pending_call
from .handoffs import Team
from .plan import Plan
from .state import TurnState
from .step import Step
from .transcript import Transcript

_DENIED_LATE = "This call was denied after it began, and may have had effects."


@trio.lowlevel.disable_ki_protection
async def pause_kind(
    state: TurnState, call: ToolCall, tool: Tool | None
) -> PendingKind | Deny | None:
    """Why the call cannot run yet; `None` if it can, or is bound to fail without running."""
    if call.subagent_history is not None:  # it has begun, so any approval was given
        return None
    if tool is None or (call.approval == "given" and not tool.runs_on_client):
        return None
    if call.approval == "asked":  # it stays asked, even if the rule would now let it run
        return "approval"
    if not can_pause(tool):
        return None
    arguments = parse_arguments(call.arguments_json)
    if arguments is None:
        return None
    try:
        # As the tool would get them, so that "5000" cannot slip past a rule about 5000.
        values = read_arguments(tool, arguments, call.arguments_json)
    except ToolError:
        return None
    except Exception:
        logger.exception("Checking the arguments of tool %r failed", call.name)
        return "approval"
    if tool.runs_on_client:
        return "client"
    if callable(tool.needs_approval):
        context: ToolContext = ToolContext(state, call)
        forbid_events(context)
        try:
            verdict: Any = await resolve(tool.needs_approval(context, values), tool.runs_on)
            if isinstance(verdict, Deny) or not verdict:
                return verdict or None
        except Exception:
            logger.exception("The needs_approval of tool %r failed, so it is asked", call.name)
    return "approval"


def askers_of(state: TurnState) -> list[tuple[Any, TurnState, str]]:
    """Each `ask` that may answer for this turn, nearest first, with its turn and its ids' start."""
    found, prefix = [], ""
    for turn in (state, *state.ancestors()):
        found += [(ask, turn, prefix) for ask in turn.active.asks]
        if turn.delegated_by is None:
            break
        prefix = nested_id(turn.delegated_by, prefix)
    return found


async def ask_about(state: TurnState, step: Step, index: int, kind: PendingKind) -> bool:
    """Settle the call with the first answer that an `ask` gives. False if none does."""
    call, asked = state.transcript.calls[index], list[object]()
    async with state.tree.setdefault(ask_about, trio.StrictFIFOLock()):
        for ask, turn, prefix in askers_of(state):
            if ask in asked:
                continue
            asked.append(ask)
            try:
                answer = await _ask(ask, turn, attrs.evolve(call, id=prefix + call.id), kind)
                await trio.lowlevel.checkpoint_if_cancelled()
                if answer is not None:
                    apply_answer(state.transcript, index, answer, step.tools[call.name], step.plan)
                    if (now := state.transcript.calls[index]).approval == "asked":
                        # Or after another pause, `take_unreported_answers` would report it again.
                        state.transcript.replace_call(index, attrs.evolve(now, approval=None))
                    for final in state.transcript.provided:
                        step.note_final(final)
                    return True
            except Exception as error:
                turn.lifecycle.fail(error)
                await trio.sleep_forever()  # which that has cancelled
            except BaseException as raised:
                state.lifecycle.note_raised_in_call(raised)  # Ctrl-C must reach every other call
                raise
    return False


@trio.lowlevel.disable_ki_protection
async def _ask(ask: Any, turn: TurnState, call: ToolCall, kind: PendingKind) -> Any:
    context: ToolContext = ToolContext(turn, call)
    forbid_events(context)
    with lone_errors():
        return await resolve(ask(context, pending_call(call, kind)))


def apply_answers(
    transcript: Transcript, answers: Mapping[str, Answer] | None, team: Team, *, has_deps: bool
) -> None:
    """Write the answers into the transcript, so that not even a stop at once can lose one."""
    answers = {} if answers is None else answers
    if not isinstance(answers, Mapping):
        raise _refuse("answers= is not a mapping.", "Pass answers={call.id: Approve()}.")
    open_calls = [transcript.calls[index] for index in transcript.open_indexes()]
    open_ids = list(_ids_of([*open_calls, *transcript.paused.values()]))
    for call_id in answers:
        if open_ids.count(call_id) != 1:
            raise _refuse(
                f"answers= names {call_id!r}, which is not one pending call of the history.",
                f"Use the ids in result.pending: {', '.join(open_ids)}."
                if open_ids
                else "No call is pending. Unless it has been answered already, pass the paused "
                "turn's result.messages as history=, or with a store its conversation_id=.",
            )
    plan = team.author_of_last_reply(transcript.messages).current()
    for index in transcript.open_indexes():
        call = transcript.calls[index]
        tool = plan.tools.get(call.name)
        inner = _inner_answers(call, answers)
        if inner and (get_team := subagent_of(tool)):
            answered = _with_inner_answers(call, inner, get_team(), plan, has_deps)
            transcript.replace_call(index, answered)
        if call.had_deps and not has_deps and isinstance(answers.get(call.id), Approve):
            _require_no_need_of_deps(call, tool, plan)
        if call.id in answers:
            apply_answer(transcript, index, answers[call.id], tool, plan)
        elif transcript.prompts and not inner:
            transcript.set_aside(index)
    for call in list(transcript.paused.values()):
        answer, inner = answers.get(call.id), _inner_answers(call, answers)
        plan = team.author_of(call, transcript.messages).current()
        tool = plan.tools.get(call.name)
        if not isinstance(answer, Deny | None) and answer != Approve():
            raise _refuse(
                f"Call {call.id!r} has begun.", "Answer its sub-agent's calls, or Deny it."
            )
        if isinstance(answer, Deny):
            text = f"{_DENIED_LATE} {answer.reason}".strip()
            result = attrs.evolve(unfinished(call), content=text, status="error")
            transcript.cut_off(result)
            transcript.denied.append((call, result))
        elif inner and (get_team := subagent_of(tool)):
            answered = _with_inner_answers(call, inner, get_team(), plan, has_deps)
            transcript.pause_in_background(answered)
        elif transcript.prompts:
            transcript.cut_off(unfinished(call))


def _inner_answers(call: ToolCall, answers: Mapping[str, Answer]) -> dict[str, Answer]:
    return {
        inner_id: answers[outer_id]
        for inner_id in _ids_of(waiting_calls(call.subagent_history or ()))
        if (outer_id := nested_id(call.id, inner_id)) in answers
    }


def _require_no_need_of_deps(call: ToolCall, tool: Tool | None, plan: Plan) -> None:
    """An approval can be used only once, so it must not go to a call that is bound to fail."""
    takes_context = tool is not None and (binder_of(tool).context is not None or tool.enabled)
    if takes_context or plan.tool_hooks or callable(plan.instructions):
        raise ConfigError(
            f"The turn that paused for call {call.id!r} had deps, but this one has none.",
            next_action="Pass deps= again. The call is still pending.",
        )


def _ids_of(calls: Iterable[ToolCall]) -> Iterator[str]:
    """The ids of these open calls, and of those that their sub-agents wait on, at any depth."""
    for call in calls:
        yield call.id
        for inner_id in _ids_of(waiting_calls(call.subagent_history or ())):
            yield nested_id(call.id, inner_id)


def _with_inner_answers(
    call: ToolCall, answers: Mapping[str, Answer], team: Team, outer: Plan, has_deps: bool
) -> ToolCall:
    if team.root.marks_results:  # a program's calls are under its agent's limits and tool hooks
        hooks = tuple(SimpleNamespace(around_tool=each) for each in outer.tool_hooks)
        team = Team(
            attrs.evolve(
                team.root, limits=outer.limits, hooks=hooks, instructions=outer.instructions
            )
        )
    child = Transcript.of_subagent(call.subagent_history or (), call.idempotency_key)
    apply_answers(child, answers, team, has_deps=has_deps)
    # The child has yet to send these calls' events. The mark tells `take_unreported_answers` so.
    for index in child.answered_by_caller:
        child.replace_call(index, attrs.evolve(child.calls[index], approval="asked"))
    return attrs.evolve(call, subagent_history=child.finish(paused=True))


def apply_answer(
    transcript: Transcript, index: int, answer: Answer, tool: Tool | None, plan: Plan
) -> None:
    call = transcript.calls[index]
    on_client = tool is not None and tool.runs_on_client
    has_begun = call.subagent_history is not None
    if isinstance(answer, Approve) and has_begun and answer.arguments is not None:
        raise _refuse(
            f"Call {call.id!r} has begun, so its arguments can no longer be edited.",
            "Answer its sub-agent's calls in result.pending.",
        )
    if isinstance(answer, Approve) and not on_client:
        arguments = call.arguments_json if answer.arguments is None else answer.arguments
        edited = _edited(call, arguments, tool if answer.arguments is not None else None)
        transcript.replace_call(index, edited)
        return
    value: object
    if isinstance(answer, Deny):
        value = ToolError(f"{_DENIED_LATE if has_begun else DENIED} {answer.reason}".strip())
    elif isinstance(answer, Provide) and on_client:
        value = answer.value
    else:
        raise _refuse(
            f"Call {call.id!r} to {call.name!r} cannot take {_describe(answer)}.",
            f"Answer it with {'Provide(value)' if on_client else 'Approve()'} or Deny(reason).",
        )
    failed = isinstance(value, ToolError)
    try:
        if tool is not None and tool.final and not failed:
            final = FinalResult.of_value(call, value, plan.output, plan.limits)
            transcript.answer_for_caller(index, final.for_history(plan.limits), final)
            return
        content = to_content(str(value) if failed else value, plan.limits)
    except ToolError as error:
        raise _refuse(
            f"The value for call {call.id!r} is too large, or has no JSON form.",
            error.next_action or "Provide text, parts or plain data.",
        ) from None
    result = ToolResultMessage(call.id, call.name, content, status="error" if failed else "ok")
    if plan.marks_results and not failed:
        result = attrs.evolve(result, form=form_of(value, uncut(value, plan.limits), plan.limits))
    transcript.answer_for_caller(index, result)


def _describe(answer: object) -> str:
    if isinstance(answer, type):
        return f"the class {answer.__name__} itself"
    return f"a {type(answer).__name__}"


def _edited(call: ToolCall, arguments: Any, checker: Tool | None) -> ToolCall:
    try:
        edited = attrs.evolve(call, arguments=arguments, approval="given")
        if checker is not None:
            if (parsed := parse_arguments(edited.arguments_json)) is None:
                raise TypeError("They are not a JSON object.")
            read_arguments(checker, parsed, edited.arguments_json)
    except (ToolError, TypeError) as error:
        problem = error.details.get("problem", error) if isinstance(error, ToolError) else error
        raise _refuse(
            f"The edited arguments of call {call.id!r} cannot work. {problem}",
            "Correct Approve(arguments=...).",
        ) from None
    return edited


def _refuse(problem: str, remedy: str) -> ConfigError:
    return ConfigError(problem, code="invalid_answer", next_action=remedy)
