"""The promise test can fail: each promise's check catches a fault planted in the source."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import agentloop

ROOT = Path(__file__).parents[2]
# Run with -c, Python looks in the working folder first, so it imports the mutated copy.
CHECK_ONE_PROMISE = """
import logging, sys
from hypothesis import Phase
sys.path.insert(1, sys.argv[1])
from tests.promises import test_promises as promises
logging.disable()
promise = getattr(promises, sys.argv[2])
promises.check([promise], phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
"""


class Mutant(NamedTuple):
    promise: str
    fault: str
    file: str
    old: str
    new: str


MUTANTS = [
    Mutant(
        "reaped",
        "a stop cancels nothing",
        "_turn/lifecycle.py",
        "or self.scope).cancel()",
        "or self.scope)",
    ),
    Mutant(
        "reaped",
        "a clean-up waits for the reader",
        "_turn/lifecycle.py",
        "self._outbox.stop_waiting()",
        "pass",
    ),
    Mutant(
        "reaped",
        "a hook around the turn is left before its tools",
        "_turn/turn_hooks.py",
        "shield=True",
        "shield=False",
    ),
    Mutant(
        "alone",
        "a stop cancels the caller's block",
        "_turn/turn.py",
        "yield Turn(driver)",
        "driver._on_end = lambda status: status == 'stopped' and nursery.cancel_scope.cancel()"
        "; yield Turn(driver)",
    ),
    Mutant(
        "ordered",
        "a failed call sends no ToolFinished",
        "_turn/calls.py",
        'not in ("ok", "error")',
        '!= "ok"',
    ),
    Mutant(
        "ordered",
        "a full outbox drops a sub-agent's end",
        "_turn/family.py",
        "outbox.put(wrapped)",
        "outbox.offer_or_drop(wrapped)",
    ),
    Mutant(
        "flat",
        "senders never wait for the reader",
        "_turn/outbox.py",
        "self._capacity = capacity",
        "self._capacity = capacity = 10**6",
    ),
    Mutant(
        "forgotten",
        "the agent's model keeps the deps",
        "_turn/driver.py",
        "    progress = start.progress\n",
        "    progress = start.progress; plan.model.kept = deps\n",
    ),
    Mutant(
        "resumable",
        "a call that never began gets no result",
        "_turn/transcript.py",
        "self.messages += results",
        "self.messages += [each for each in results if each.status != 'not_run']",
    ),
    Mutant(
        "resumable",
        "a stop loses the steers that wait",
        "_turn/transcript.py",
        "self.messages += self.steers",
        "pass",
    ),
    Mutant(
        "bounded",
        "a reply has no cap",
        "_turn/model_call.py",
        "limits.max_response_bytes",
        "limits.max_response_bytes * 1000",
    ),
    Mutant(
        "loud",
        "a failed turn raises nothing",
        "_turn/turn.py",
        "raise error",
        "pass",
    ),
    Mutant(
        "loud",
        "a lone error arrives in a group",
        "_turn/turn.py",
        "with bare_errors():",
        "if True:",
    ),
    Mutant(
        "true",
        "usage that is not reported counts as none",
        "_turn/model_call.py",
        "state.budget.usage_of(request, reply, None)",
        "reply.usage",
    ),
    Mutant(
        "true",
        "a call that is cut off is said not to have run",
        "_values/history.py",
        'status="interrupted"',
        'status="not_run"',
    ),
    Mutant(
        "true",
        "a final tool's answer is the history's cut text",
        "_turn/answering.py",
        "else final.answer()",
        "else source.text",
    ),
    Mutant(
        "true",
        "a sub-agent's approved call is forgotten",
        "_turn/transcript.py",
        "result = attrs.evolve(result, subagent_calls=record)",
        "result = attrs.evolve(result, subagent_calls=None)",
    ),
    Mutant(
        "reaped",
        "a background call ignores a stop",
        "_turn/background.py",
        "with job.scope:",
        "with trio.CancelScope(shield=True):",
    ),
    Mutant(
        "reaped",
        "an early call ignores a stop",
        "_turn/early.py",
        "with early.scope:",
        "with trio.CancelScope(shield=True):",
    ),
    Mutant(
        "reaped",
        "a question ignores a stop",
        "_turn/approvals.py",
        "    with lone_errors():\n",
        "    with trio.CancelScope(shield=True), lone_errors():\n",
    ),
    Mutant(
        "ordered",
        "a background call sends no ToolFinished",
        "_turn/background.py",
        "state.outbox.put(finished_event(result))",
        "pass",
    ),
    Mutant(
        "ordered",
        "a daemon's end is not reported",
        "_turn/background.py",
        "not (is_cut and state.lifecycle.is_stopping)",
        "not is_cut",
    ),
    Mutant(
        "ordered",
        "an early call's events show before its reply is whole",
        "_turn/early.py",
        "deque[Event] | None = deque()",
        "deque[Event] | None = deque(); self.put = outbox.put",
    ),
    Mutant(
        "ordered",
        "two calls are asked about at once",
        "_turn/approvals.py",
        "state.tree.setdefault(ask_about, trio.StrictFIFOLock())",
        "trio.Lock()",
    ),
    Mutant(
        "flat",
        "an early call's events are lost",
        "_turn/early.py",
        "await self._outbox.send(self._held[0])",
        "pass",
    ),
    Mutant(
        "forgotten",
        "a background call's turn is kept",
        "_turn/background.py",
        "        self.nursery = nursery\n",
        "        self.nursery = nursery; Background.kept = state\n",
    ),
    Mutant(
        "resumable",
        "a pause loses the notices that wait",
        "_turn/transcript.py",
        "return *self.so_far(), *self.prompts, *self.steers",
        "return self.so_far()",
    ),
    Mutant(
        "true",
        "the answer does not wait for a background call",
        "_turn/background.py",
        "if not job.is_daemon]",
        "if False]",
    ),
]


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda each: f"{each.promise}: {each.fault}")
def test_the_promise_catches_the_fault(mutant, tmp_path):
    """It must be that promise's own assertion that fails, and not an import or a crash."""
    path = shutil.copytree(Path(agentloop.__file__).parent, tmp_path / "agentloop") / mutant.file
    source = path.read_text()
    assert source.count(mutant.old) == 1, f"Update this mutant: {mutant.file} has changed."
    path.write_text(source.replace(mutant.old, mutant.new))

    command = [sys.executable, "-c", CHECK_ONE_PROMISE, str(ROOT), mutant.promise]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    assert run.returncode, "The mutant survived. Strengthen tests/promises."
    assert f", in {mutant.promise}\n" in run.stderr, run.stderr
    # Hypothesis puts it in a group if the fault shows in only some orders of the tasks.
    assert re.search(r"^[ |]*AssertionError", run.stderr, re.MULTILINE), run.stderr
