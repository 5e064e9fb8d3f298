// One loop keeps the page in step with the service: send what the customer asked for, read the
// thread, and follow its turn. Reloads, other tabs and crashes all take that same path.

import * as api from "./api.js";
import * as draft from "./draft.js";
import { showThreads } from "./threads.js";
import { Transcript } from "./transcript.js";
import { describe } from "./trouble.js";
import { byId, drawTranscript, followTheEnd, setText } from "./view.js";

const PHASES = {
  loading: "Loading…",
  idle: "",
  sending: "Sending…",
  working: "Working…",
  resuming: "Resuming…",
  stopping: "Stopping…",
  offline: "We cannot reach the shop, so this page may be out of date. Reconnecting…",
  refused: "This chat cannot be opened. Please reload the page, or start a new chat.",
};
const [prompt, send, stop, error] = ["prompt", "send", "stop", "error"].map(byId);

let phase = "loading";
let transcript = new Transcript();
let outbox = null; // the request that the loop is to send next
let trouble = null; // the last request, if it failed
let wake = () => {};

function draw(newPhase = phase) {
  phase = newPhase;
  const focused = document.activeElement;
  const isIdle = phase === "idle";
  drawTranscript(transcript, isIdle);
  const { alert = "", status = "" } = trouble ? describe(trouble, transcript) : {};
  const isDeleted = transcript.isEmpty && !api.isNew();
  const hint = transcript.calls("asking").length ? "Waiting for your decision." : "";
  setText(error, alert);
  setText(byId("status"), PHASES[phase] || status || hint);
  setText(byId("deleted"), isIdle && isDeleted ? "This chat was deleted. You can start a new one here." : "");
  byId("welcome").hidden = !isIdle || transcript.items.length > 0;
  send.disabled = !isIdle && phase !== "offline";
  byId("log").ariaBusy = send.disabled; // so that a screen reader waits for whole sentences
  stop.hidden = !["working", "resuming", "stopping"].includes(phase);
  stop.disabled = phase === "stopping";
  const isGone = focused.disabled || !focused.checkVisibility();
  if (isGone && [focused, document.body].includes(document.activeElement)) prompt.focus();
}

function submit(request) {
  if (!request || send.disabled) return;
  outbox = { runId: crypto.randomUUID(), ...request };
  trouble = null;
  followTheEnd();
  draw("sending");
  wake();
}

// An edit drops all after its message, and another tab may have moved on since the page was drawn.
async function checkEdit(messageId) {
  const now = new Transcript(await api.readThread());
  if (!now.find(messageId)) throw new api.Problem("stale_edit", 409);
  if (!now.canReplace(messageId)) throw new api.Problem("paid_since", 409);
  if (now.version !== transcript.version) throw new api.Problem("thread_changed", 409);
}

async function deliver(request) {
  const decisions = transcript.calls("approving", "denying").map(({ id, state }) => ({ id, state }));
  try {
    if (request.forwardedProps?.replace) await checkEdit(request.messages[0].id);
    await api.startRun(request);
    draft.clearIfSent((sent) => sent.runId === request.runId);
  } catch (problem) {
    if (problem.code === "stale_edit") draft.keepAsNew(request.runId);
    trouble = { request, decisions, problem };
  }
}

async function catchUp() {
  if (phase === "idle" && (await api.readTurn()).version === transcript.version) return;
  for (let wasCutOff = phase === "offline"; ; wasCutOff = false) {
    const [about, pages] = await Promise.all([api.readAbout(), api.readThread(), showThreads()]);
    if (outbox) return; // the customer was quicker, and the loop comes back here after sending
    setText(byId("model"), `Model: ${about.model}`);
    if (phase === "idle" && pages[0].version !== transcript.version) trouble = null; // old news by now
    transcript = new Transcript(pages);
    const { lastEventId, isResuming, isStopping } = transcript.turn ?? {};
    if (!transcript.isEmpty) api.markBegun();
    draft.clearIfSent((sent) => transcript.shows(sent));
    if (trouble?.request && transcript.shows(trouble.request)) trouble = null;
    if (trouble) trouble.isChecked = true;
    if (!lastEventId) return draw("idle");
    if (isStopping) draw("stopping");
    else draw(isResuming || wasCutOff ? "resuming" : "working");
    for await (const event of api.followRun(lastEventId)) {
      transcript.apply(event);
      draw();
    }
  }
}

function decide(call, state) {
  call.state = state;
  draw();
  if (transcript.calls("asking").length) return; // the service takes all the answers at once
  const resume = transcript.calls("approving", "denying").map(({ interruptId, state }) => (
    { interruptId, status: "resolved", payload: { approved: state === "approving" } }
  ));
  submit({ resume });
}

const say = (content, idToReplace) => submit(api.requestFor(content, idToReplace));
const ACTIONS = {
  approve: (call) => decide(call, "approving"),
  deny: (call) => decide(call, "denying"),
  edit: draft.edit,
  regenerate: (message) => say(message.text, message.id),
};

// The second click of a double-click lands on whatever has moved under the pointer, even Approve.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
byId("log").addEventListener("click", ({ target }) => {
  if (phase !== "idle" || !target.dataset.action) return;
  ACTIONS[target.dataset.action](transcript.find(target.closest("[data-id]").dataset.id));
});
byId("welcome").addEventListener("click", ({ target }) => target.matches("button") && say(target.textContent));
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!send.disabled) submit(draft.toRequest());
});
stop.addEventListener("click", () => {
  const { runId } = transcript.turn;
  trouble = null;
  draw("stopping");
  api.stopRun().catch((problem) => {
    trouble = { runId, problem };
    draw(phase === "stopping" ? "working" : phase);
  });
});
for (const name of ["visibilitychange", "threaddeleted"]) document.addEventListener(name, () => wake());

for (;;) {
  const request = outbox;
  outbox = null;
  if (request) await deliver(request);
  try {
    await catchUp();
  } catch (problem) {
    if (!(problem instanceof api.Problem)) reportError(problem);
    transcript.loseTrack();
    if (!outbox) draw(problem.isRefusal ? "refused" : "offline");
  }
  if (outbox) continue;
  await new Promise((resolve) => {
    wake = resolve;
    if (!document.hidden) setTimeout(resolve, api.CHECK_EVERY_MS);
  });
}
