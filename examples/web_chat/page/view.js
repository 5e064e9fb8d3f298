// Draws the transcript. Text only ever goes into text nodes, so it cannot become markup.
// Elements are changed in place, so focus and selected text outlive an update.

import { STATES, UNSURE, fieldsOf, titleOf } from "./words.js";

export const byId = (id) => document.getElementById(id);
export const copyOf = (template) => byId(template).content.firstElementChild.cloneNode(true);

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const [log, scroller] = [byId("log"), byId("scroller")];

// Follow new content, unless the reader has scrolled up.
let following = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  following = scrollHeight - scrollTop - clientHeight < 40 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
});
const resizes = new ResizeObserver(() => {
  if (following) scroller.scrollTop = scroller.scrollHeight;
});
resizes.observe(log);
resizes.observe(scroller);

export function followTheEnd() {
  following = true;
}

function drawCall(card, call, isIdle) {
  const part = (selector) => card.querySelector(selector);
  const { done, total } = call.progress ?? {};
  const hasProgress = call.state === "running" && Number.isFinite(done) && Number.isFinite(total) && total > 0;
  if (hasProgress) Object.assign(part("progress"), { max: total, value: done });
  card.dataset.state = call.state;
  card.ariaLabel = titleOf(call);
  setText(part(".name"), titleOf(call));
  setText(part(".state"), hasProgress ? `${done} of ${total}` : STATES[call.state]);
  // An error's text is written for the model.
  setText(part(".result"), { done: call.result, unsure: UNSURE }[call.state] ?? "");
  const [list, cells] = [part(".arguments"), fieldsOf(call).flat()];
  while (list.children.length > cells.length) list.lastChild.remove();
  cells.forEach((text, index) => {
    setText(list.children[index] ?? list.appendChild(document.createElement(index % 2 ? "dd" : "dt")), text);
  });
  // The card and not a button, so that a stray Enter approves nothing.
  const canAnswer = isIdle && call.state === "asking";
  if (!canAnswer && part(".decision").contains(document.activeElement)) card.focus();
  part(".decision").hidden = !canAnswer;
}

// The host is shown too, as a title can say anything. Any other scheme could run a script.
function drawSources(list, sources) {
  while (list.children.length > sources.length) list.lastChild.remove();
  sources.forEach(({ url, title }, index) => {
    const [link, host] = (list.children[index] ?? list.appendChild(copyOf("source"))).children;
    const address = /^https?:\/\//i.test(url) && URL.canParse(url) ? new URL(url) : null;
    if (address) link.href = address;
    else link.removeAttribute("href");
    setText(link, title || url);
    setText(host, address?.host ?? "");
  });
}

function elementAt(index, { kind, id }) {
  const old = log.children[index];
  // A card is never reused for another call: a finger on its way to Approve means this one.
  if (old?.dataset.kind === kind && (kind !== "tool" || old.dataset.id === id)) return old;
  const element = copyOf(kind);
  element.dataset.kind = kind;
  if (old) old.replaceWith(element);
  else log.append(element);
  return element;
}

export function drawTranscript(transcript, isIdle) {
  const items = [...transcript.items];
  const question = items.findLast((item) => item.kind === "user");
  if (isIdle && question && transcript.canReplace(question.id) && !transcript.calls("asking").length) {
    items.push({ kind: "again", id: question.id, text: items.at(-1).kind === "failure" ? "Try again" : "Regenerate" });
  }
  items.forEach((item, index) => {
    const element = elementAt(index, item);
    element.dataset.id = item.id ?? "";
    if (item.kind === "tool") return drawCall(element, item, isIdle);
    if (item.kind === "sources") return drawSources(element, item.sources);
    setText(element.querySelector(".text") ?? element, item.text);
    if (item.kind !== "user") return;
    // Not disabled, which would take the focus from it whenever another tab starts a turn.
    element.querySelector("button").ariaDisabled = !isIdle;
    element.querySelector("button").hidden = !transcript.canReplace(item.id);
  });
  while (log.children.length > items.length) log.lastChild.remove();
}
