// Draws the conversation. Text only ever goes into text nodes, so it cannot become markup.

const log = document.getElementById("log");
const scroller = document.getElementById("scroller");
const template = document.getElementById("tool").content.firstElementChild;

const LABELS = {
  waiting: "Waiting",
  running: "Running",
  asking: "Needs your approval",
  approved: "Approved",
  denied: "Denied",
  done: "Done",
  failed: "Failed",
  stopped: "Stopped",
  skipped: "Not run",
};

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

export function addText(kind, text = "") {
  const paragraph = document.createElement("p");
  paragraph.className = kind;
  paragraph.dir = "auto";
  paragraph.textContent = text;
  log.append(paragraph);
  following ||= kind === "user";
  return paragraph;
}

// What is approved must be what is read: spell out invisible and direction-changing characters.
function visible(text) {
  return text.replace(/\p{Cf}/gu, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
}

export class ToolCard {
  element = template.cloneNode(true);

  constructor(name) {
    this.part("name").textContent = name;
    this.element.ariaLabel = name;
    this.element.querySelector("progress").ariaLabel = `Progress of ${name}`;
    this.state = "waiting";
    log.append(this.element);
  }

  part(name) {
    return this.element.querySelector(`.${name}`);
  }

  get state() {
    return this.element.dataset.state;
  }

  set state(state) {
    this.element.dataset.state = state;
    this.part("state").textContent = LABELS[state];
    this.part("decision").hidden = state !== "asking";
  }

  // As written, not parsed: JavaScript would round a long order number.
  addArguments(text) {
    this.part("arguments").append(visible(text));
  }

  showProgress({ done, total }) {
    if (!Number.isFinite(done) || !Number.isFinite(total) || total <= 0) return;
    Object.assign(this.element.querySelector("progress"), { max: total, value: done });
    this.part("state").textContent = `${done} of ${total}`;
  }

  finish(state, result) {
    this.state = state;
    this.part("result").textContent = result;
  }

  ask(decide) {
    this.state = "asking";
    this.part("approve").onclick = () => decide(true);
    this.part("deny").onclick = () => decide(false);
  }
}
