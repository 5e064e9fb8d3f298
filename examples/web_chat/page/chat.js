// One loop keeps the page in step with the service: send what the customer asked for, read the
// thread, and follow its turn. Reloads, other tabs and crashes all take that same path.

import * as api from "./api.js";
import * as draft from "./draft.js";
import { showThreads } from "./threads.js";
import { Transcript } from "./transcript.js";
import { byId, drawTranscript, followTheEnd, setText } from "./view.js";
import { explain } from "./words.js";

const CHECK_EVERY_MS = 2000; // for a turn that another tab or device has started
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
let unconfirmed = null; // the runId of a request that failed, but may have arrived
let wake = () => {};

function draw(newPhase = phase) {
  phase = newPhase;
  const focused = document.activeElement;
  const isIdle = phase === "idle";
  drawTranscript(transcript, isIdle);
  setText(byId("status"), isIdle && transcript.calls("asking").length ? "Waiting for your decision." : PHASES[phase]);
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
  setText(error, "");
  followTheEnd();
  draw("sending");
  wake();
}

async function deliver(request) {
  try {
    const messageId = request.messages?.[0].id;
    if (transcript.items.some((item) => item.id === messageId && item.kind === "user")) {
      // An edit. Look again, as another tab may have paid a refund since the page was drawn.
      if (!new Transcript(await api.readThread()).canReplace(messageId)) throw new api.Problem("paid_since", 409);
    }
    await api.startRun(request);
    draft.clearIfSentAs(request.runId);
  } catch (problem) {
    const mayHaveArrived = request.resume && !problem.isRefusal;
    setText(error, `${mayHaveArrived ? "Your decision may or may not have arrived." : "Not sent."} ${explain(problem)}`);
    unconfirmed = request.runId;
  }
}

async function catchUp() {
  if (phase === "idle" && (await api.readVersion()) === transcript.version) return;
  for (let wasCutOff = phase === "offline"; ; wasCutOff = false) {
    const [about, pages] = await Promise.all([api.readAbout(), api.readThread(), showThreads()]);
    if (outbox) return; // the customer was quicker, and the loop comes back here after sending
    setText(byId("model"), `Model: ${about.model}`);
    transcript = new Transcript(pages);
    const { runId, lastEventId, isResuming, isStopping } = transcript.turn ?? {};
    draft.clearIfSentAs(runId);
    if (runId === unconfirmed) setText(error, "");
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

const say = (content, id = crypto.randomUUID()) => submit({ messages: [{ id, role: "user", content }] });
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
  ACTIONS[target.dataset.action](transcript.items.find((item) => item.id === target.closest("[data-id]").dataset.id));
});
byId("welcome").addEventListener("click", ({ target }) => target.matches("button") && say(target.textContent));
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!send.disabled) submit(draft.toRequest());
});
stop.addEventListener("click", () => {
  setText(error, "");
  draw("stopping");
  api.stopRun().catch((problem) => {
    setText(error, `It may not have stopped. ${explain(problem)}`);
    if (phase === "stopping") draw("working");
  });
});
document.addEventListener("visibilitychange", () => wake());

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
    if (!document.hidden) setTimeout(resolve, CHECK_EVERY_MS);
  });
}
