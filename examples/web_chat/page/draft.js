// The message box. Its text, caret and edit are kept for each chat, across reloads of the tab.

import { requestFor, threadId } from "./api.js";
import { byId } from "./view.js";

const prompt = byId("prompt");
const key = `draft ${threadId}`;
// editing: the id of the message to replace, and the text that was put aside for it.
// sent: the request for this text, until the service is known to have it.
let { text = "", caret = [0, 0], editing = null, sent = null } = JSON.parse(sessionStorage.getItem(key)) ?? {};

function save() {
  const caret = [prompt.selectionStart, prompt.selectionEnd];
  sessionStorage.setItem(key, JSON.stringify({ text: prompt.value, caret, editing, sent }));
}

function show(text) {
  prompt.value = text;
  byId("editing").hidden = !editing;
  save();
}

export function edit({ id, text }) {
  editing = { id, aside: editing?.aside ?? prompt.value };
  sent = null;
  show(text);
  prompt.focus();
}

function cancelEdit() {
  if (!editing) return;
  const { aside } = editing;
  editing = sent = null;
  show(aside);
  prompt.focus();
}

// The same text again makes the same request, so the service takes it once however often it is sent.
export function toRequest() {
  const content = prompt.value.trim();
  if (!content) return null;
  if (sent?.messages[0].content !== content) sent = requestFor(content, editing?.id);
  save();
  return sent;
}

// The text stays in the box until the service has it. What was typed after it stays for good.
export function clearIfSent(hasArrived) {
  if (!sent || !hasArrived(sent)) return;
  const [{ content }] = sent.messages;
  const typed = prompt.value.trimStart();
  const rest = typed.startsWith(content) ? typed.slice(content.length).trimStart() : typed;
  const aside = editing?.aside ?? "";
  editing = sent = null;
  show(aside + rest);
}

// The message to replace is gone, so the edit becomes an ordinary draft.
export function keepAsNew(runId) {
  if (sent?.runId !== runId) return;
  const { aside } = editing;
  editing = sent = null;
  show(aside ? `${prompt.value}\n${aside}` : prompt.value);
}

show(text);
prompt.setSelectionRange(...caret);
prompt.addEventListener("input", save);
addEventListener("pagehide", save);
byId("cancel").addEventListener("click", cancelEdit);
prompt.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") cancelEdit();
  if (event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  prompt.form.requestSubmit();
});
