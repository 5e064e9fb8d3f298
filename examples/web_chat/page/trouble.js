// What to say about a request that failed: a red `alert`, a quiet `status`, or nothing.
// It is worded afresh at each draw, so that the page says only what is still true.

import { explain } from "./words.js";

// The states of a call that agree with a decision, whichever tab it came from.
const AGREEING = {
  approving: ["waiting", "running", "done", "stopped", "failed", "unsure"],
  denying: ["waiting", "denied", "skipped"],
};

// A failed stop has its turn's `runId` and no `request`. `isChecked`: the thread has been read since.
export function describe({ request, decisions, runId, problem, isChecked }, transcript) {
  const liveRunId = transcript.turn?.lastEventId && transcript.turn.runId;
  const alert = (text, cause = problem) => ({ alert: `${text} ${explain(cause)}` });
  if (!request) return runId === liveRunId ? alert("It may not have stopped.") : {};
  if (!isChecked && !problem.isRefusal) {
    return alert(`Your ${request.resume ? "decision" : "message"} may or may not have arrived.`);
  }
  const isIn = (states, id) => transcript.calls(...states).some((call) => call.id === id);
  if (request.resume && !decisions.some(({ id }) => isIn(["asking", "approving", "denying"], id))) {
    const agrees = decisions.every(({ id, state }) => isIn(AGREEING[state], id));
    return agrees ? {} : alert("Not sent.", { code: "unknown_interrupt" });
  }
  const hasPassed = problem.code === "unreachable" || (problem.code === "thread_busy" && isChecked && !liveRunId);
  return hasPassed ? { status: "That was not sent. Please try again." } : alert("Not sent.");
}
