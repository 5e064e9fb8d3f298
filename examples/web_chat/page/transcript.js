// Turns stored messages and live events into a list of items to draw.
// A call's outcome only ever comes from the service: a guess could hide a payment.

import { CUT_OFF, explain, movesMoney } from "./words.js";

const textOf = (content) =>
  typeof content === "string" ? content : content.map((part) => part.text ?? `[${part.type}]`).join("\n");

function stateOf({ status, denied }, text) {
  if (status === "ok") return "done";
  if (status === "not_run") return "skipped";
  if (status === "interrupted") return "stopped";
  if (denied) return "denied";
  // Any other error, such as a timeout, may have come after the money moved.
  return /^(Nothing was paid|Invalid arguments for)/.test(text) ? "skipped" : "failed";
}

export class Transcript {
  items = [];
  #background = [];

  constructor(pages = []) {
    this.turn = pages.at(-1)?.turn ?? null;
    this.version = pages.at(-1)?.version ?? null;
    for (const { messages, endings } of pages) {
      this.#addEndings(endings, null);
      for (const message of messages) {
        this.#addMessage(message);
        this.#addEndings(endings, message.id);
      }
    }
    for (const { id, toolCallId } of this.turn?.interrupts ?? []) {
      this.#update(toolCallId, { state: "asking", interruptId: id });
    }
  }

  get isEmpty() {
    return !this.turn && !this.items.length;
  }

  find(id) {
    return this.items.findLast((item) => item.id === id);
  }

  // Whether a request has arrived. A new message shows that even after later turns.
  shows({ runId, messages, forwardedProps }) {
    return this.turn?.runId === runId || Boolean(messages && !forwardedProps?.replace && this.find(messages[0].id));
  }

  calls(...states) {
    return this.items.filter((item) => item.kind === "tool" && states.includes(item.state));
  }

  // An edit drops all that follows its message. The customer and the model must not lose a payment.
  canReplace(messageId) {
    const index = this.items.findIndex((item) => item.id === messageId);
    const spent = this.calls("running", "done", "unsure").filter(movesMoney);
    return !spent.some((call) => this.items.indexOf(call) > index);
  }

  // Nobody will tell us how the calls in progress end, or not for now.
  loseTrack(spared = []) {
    for (const call of this.calls("running")) {
      if (!spared.some((id) => `${call.id}/`.startsWith(`${id}/`))) this.#finish(call, "stopped");
    }
  }

  apply(event) {
    if (event.subagentRunId) return; // the calls that it asks about come as the top agent's
    switch (event.type) {
      case "TEXT_MESSAGE_START":
        // If the model speaks while a call is open, that call is in the background or a crash cut it off.
        this.loseTrack(this.#background);
        return this.items.push({ kind: "assistant", id: event.messageId, text: "" });
      case "TEXT_MESSAGE_CONTENT":
        return (this.find(event.messageId).text += event.delta);
      case "TOOL_CALL_START":
        return this.#addCall(event.toolCallId, event.toolCallName, "");
      case "TOOL_CALL_ARGS":
        return (this.find(event.toolCallId).arguments += event.delta);
      case "TOOL_CALL_RESULT":
        return this.#addResult(event);
      case "CUSTOM":
        return this.#applyCustom(event);
    }
  }

  #applyCustom({ name, value, metadata }) {
    if (name === "progress") this.#update(metadata.toolCallId, { progress: value });
    if (name === "agentloop.tool_started") this.#update(value.toolCallId, { state: "running" });
    if (name === "agentloop.tool_backgrounded") this.#background.push(value.toolCallId);
    if (name === "agentloop.hosted_tool_called") this.#addSearch(value.messageId, value);
    if (name === "agentloop.citations") this.#addSources(value.citations);
    if (name === "agentloop.cut_off") this.items.push({ kind: "note", text: CUT_OFF });
    if (name === "agentloop.retrying") {
      const voided = [...value.messageIds, ...value.toolCallIds];
      this.items = this.items.filter((item) => !voided.includes(item.id ?? item.messageId));
    }
  }

  #update(id, changes) {
    Object.assign(this.find(id) ?? {}, changes);
  }

  #addMessage({ id, role, content, toolCalls = [], ...rest }) {
    for (const call of rest.metadata?.hostedCalls ?? []) this.#addSearch(id, call);
    if (role === "tool") this.#addResult({ content, ...rest });
    else if (role !== "reasoning" && content) this.items.push({ kind: role, id, text: textOf(content) });
    for (const call of toolCalls) this.#addCall(call.id, call.function.name, call.function.arguments);
    if (rest.metadata?.citations) this.#addSources(rest.metadata.citations);
    if (rest.metadata?.finishReason) this.items.push({ kind: "note", text: CUT_OFF });
  }

  // Above the reply's text, as a stored message does not say where in it the search came.
  #addSearch(messageId, { name, arguments: { query } }) {
    const text = name === "web_search" ? `Searched the web${query ? ` for “${query}”` : ""}.` : `Used ${name}.`;
    const index = this.items.findIndex((item) => item.id === messageId);
    this.items.splice(index < 0 ? this.items.length : index, 0, { kind: "search", messageId, text });
  }

  #addSources(citations) {
    this.items.push({ kind: "sources", sources: [...new Map(citations.map((each) => [each.url, each])).values()] });
  }

  #addCall(id, name, json) {
    this.items.push({ kind: "tool", id, name, arguments: json, state: "waiting" });
  }

  #addResult({ toolCallId, content, metadata }) {
    const call = this.find(toolCallId);
    if (!call) return;
    call.result = textOf(content);
    this.#finish(call, stateOf(metadata, call.result));
  }

  #finish(call, state) {
    call.state = movesMoney(call) && ["stopped", "failed"].includes(state) ? "unsure" : state;
  }

  #addEndings(endings, messageId) {
    for (const { status, error } of endings.filter((ending) => ending.afterMessageId === messageId)) {
      if (status === "stopped") this.items.push({ kind: "note", text: "Stopped." });
      else this.items.push({ kind: "failure", text: explain(error ?? {}) });
    }
  }
}
