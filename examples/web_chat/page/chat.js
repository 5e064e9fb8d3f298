// The store is the truth: after a reload, a refusal or a cut stream, everything is drawn again from it.

import * as api from "./api.js";
import { ToolCard, addText } from "./view.js";

const [log, prompt, send, stop, status, error, model, composer] =
  ["log", "prompt", "send", "stop", "status", "error", "model", "composer"]
    .map((id) => document.getElementById(id));
const texts = new Map(); // by message id
const cards = new Map(); // by call id
let unconfirmed = null; // a message whose request failed, but may have arrived

function setPhase(phase, words = "") {
  if (document.activeElement === stop || document.activeElement === send) prompt.focus();
  send.disabled = phase !== "idle";
  send.hidden = phase === "running";
  stop.hidden = phase !== "running";
  log.ariaBusy = phase !== "idle"; // so that a screen reader waits for whole sentences
  status.textContent = words;
}

function showResult({ toolCallId, content, metadata }) {
  const text = typeof content === "string" ? content : content.map((part) => part.text ?? `[${part.type}]`).join("\n");
  const states = { ok: "done", error: "failed", interrupted: "stopped", not_run: "skipped" };
  const isDenied = metadata.status === "error" && text.startsWith("This call was denied");
  cards.get(toolCallId)?.finish(isDenied ? "denied" : states[metadata.status], text);
}

function showMessage(message) {
  if (message.role === "tool") return showResult(message);
  if (message.role === "reasoning") return;
  if (message.content) texts.set(message.id, addText(message.role, message.content));
  for (const call of message.toolCalls ?? []) {
    cards.set(call.id, new ToolCard(call.function.name));
    cards.get(call.id).addArguments(call.function.arguments);
  }
}

function showCustom({ name, value, metadata }) {
  if (name === "progress") cards.get(metadata.toolCallId)?.showProgress(value);
  if (name === "agentloop.tool_started") cards.get(value.toolCallId).state = "running";
  if (name === "agentloop.retrying") {
    for (const id of value.messageIds) texts.get(id)?.remove();
    for (const id of value.toolCallIds) cards.get(id)?.element.remove();
  }
}

function skipCalls(...states) {
  for (const card of cards.values()) if (states.includes(card.state)) card.state = "skipped";
}

function showEnd({ interrupts = [], isStopped, failure }) {
  if (isStopped) addText("note", "Stopped.");
  if (failure) addText("failure", failure.message);
  const resume = [];
  for (const { id, toolCallId } of interrupts) {
    const card = cards.get(toolCallId);
    card.ask((approved) => {
      card.state = approved ? "approved" : "denied";
      resume.push({ interruptId: id, status: "resolved", payload: { approved } });
      focusNext();
      if (resume.length === interrupts.length) run({ resume });
    });
  }
  skipCalls("waiting");
  setPhase("idle", interrupts.length ? "Waiting for your decision." : "");
  if (interrupts.length && !prompt.value) focusNext();
}

// The card and not its button, so that a stray Enter approves nothing.
function focusNext() {
  ([...cards.values()].find((card) => card.state === "asking")?.element ?? prompt).focus();
}

function showEvent(event) {
  switch (event.type) {
    case "TEXT_MESSAGE_START":
      return texts.set(event.messageId, addText("assistant"));
    case "TEXT_MESSAGE_CONTENT":
      return texts.get(event.messageId).append(event.delta);
    case "TOOL_CALL_START":
      return cards.set(event.toolCallId, new ToolCard(event.toolCallName));
    case "TOOL_CALL_ARGS":
      return cards.get(event.toolCallId).addArguments(event.delta);
    case "TOOL_CALL_RESULT":
      return showResult(event);
    case "CUSTOM":
      return showCustom(event);
    case "RUN_FINISHED":
      return showEnd({ ...event.outcome, isStopped: event.outcome.type === "cancelled" });
    case "RUN_ERROR":
      if (event.code === "internal_error") throw new Error(event.message); // the turn may live on
      return showEnd({ failure: event });
  }
}

async function follow(events) {
  setPhase("running", "Working…");
  for await (const event of events) showEvent(event);
}

async function redraw() {
  const [about, { messages, turn }] = await Promise.all([api.readAbout(), api.readThread()]);
  model.textContent = `Model: ${about.model}`;
  log.replaceChildren();
  texts.clear();
  cards.clear();
  messages.forEach(showMessage);
  if (texts.has(unconfirmed?.id) && prompt.value === unconfirmed.content) {
    prompt.value = error.textContent = "";
  }
  unconfirmed = null;
  if (turn?.lastEventId) return follow(await api.rejoinRun(turn.lastEventId));
  showEnd({ interrupts: turn?.interrupts, isStopped: turn?.status === "stopped", failure: turn?.error });
}

async function load() {
  for (let delay = 500; ; delay = Math.min(2 * delay, 5000)) {
    try {
      return await redraw();
    } catch (problem) {
      if (!(problem instanceof api.Unreachable)) {
        error.textContent = problem.message;
        return setPhase("broken", "Reload the page to try again.");
      }
      setPhase("loading", `${problem.message} Reconnecting…`);
      await new Promise((resolve) => setTimeout(resolve, delay));
    }
  }
}

async function run(input, message = null) {
  error.textContent = "";
  setPhase("loading", "Sending…");
  if (message) skipCalls("asking", "approved"); // a new message answers them as not run
  let events;
  try {
    events = await api.startRun(input);
  } catch (problem) {
    error.textContent = `Not sent. ${problem.message}`;
    if (message) prompt.value = [message.content, prompt.value].filter(Boolean).join("\n");
    unconfirmed = message;
    return load();
  }
  if (message) showMessage(message);
  await follow(events).catch(load);
}

function say(content) {
  const message = { id: crypto.randomUUID(), role: "user", content };
  prompt.focus();
  run({ messages: [message] }, message);
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const content = prompt.value.trim();
  if (send.disabled || !content) return;
  prompt.value = "";
  say(content);
});
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
stop.addEventListener("click", () => {
  api.stopRun().catch((problem) => (error.textContent = `Not stopped. ${problem.message}`));
});
for (const suggestion of document.querySelectorAll("#welcome button")) {
  suggestion.addEventListener("click", () => send.disabled || say(suggestion.textContent));
}

load();
