// What a customer reads in place of tool names, JSON and error codes. Change it along with shop.py.

// Pads the digits and never rounds them, so that the card shows what the tool is given.
const euros = (digits) => `${digits.replace(/^-?\d+$/, "$&.00").replace(/\.\d$/, "$&0")} EUR`;

const TITLES = new Map([["check_stock", "Stock check"], ["quote_shipping", "Shipping quote"], ["refund", "Refund"]]);
const FIELDS = new Map([["product", ["Product"]], ["city", ["City"]], ["order", ["Order"]], ["euros", ["Amount", euros]]]);
// Any other tool is taken to move money, so one that is missing here errs on the safe side.
const HARMLESS = ["check_stock", "quote_shipping"];

export const movesMoney = (call) => !HARMLESS.includes(call.name);
export const titleOf = (call) => TITLES.get(call.name) ?? call.name;

export const STATES = {
  waiting: "Waiting",
  asking: "Needs your approval",
  approving: "Approval not confirmed yet",
  denying: "Denial not confirmed yet",
  running: "Running",
  done: "Done",
  denied: "Denied",
  skipped: "Not run",
  stopped: "Stopped",
  failed: "Failed",
  unsure: "Not confirmed",
};

export const CUT_OFF = "This answer was cut off, so it is not complete.";
export const UNSURE = "It may have gone through. Please check with the shop before you ask for it again.";

// What is approved must be what is read: spell out invisible and direction-changing characters.
const visible = (text) => text.replace(/\p{Cf}/gu, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);

// Numbers are kept as they were written, since JavaScript would round a long order number.
function keepDigits(key, value, context) {
  if (typeof value !== "number") return value;
  if (!context && Math.abs(value) > Number.MAX_SAFE_INTEGER) throw new RangeError(); // an older browser
  return context?.source ?? String(value);
}

// A label and a value for every argument, known or not.
export function fieldsOf(call) {
  try {
    return Object.entries(JSON.parse(call.arguments, keepDigits)).map(([key, value]) => {
      const [label, format = String] = FIELDS.get(key) ?? [key];
      return [label, format(typeof value === "string" ? value : JSON.stringify(value))].map(visible);
    });
  } catch {
    return call.state === "waiting" ? [] : [["Details", visible(call.arguments)]]; // if waiting, more may come
  }
}

// None of these says that nothing happened: a turn can fail after its refund was paid.
const BUSY = "We are busy right now. Please try again in a moment.";
const PROBLEMS = {
  unreachable: "We could not reach the shop.",
  thread_busy: "The assistant is still answering in that chat.",
  unknown_interrupt: "That request was no longer open. See above for what became of it.",
  paid_since: "A refund was or may have been made after that message, so it can no longer be changed.",
  stale_edit: "The message to replace is no longer in this chat. You can send a new one.",
  thread_changed: "This chat has changed meanwhile. Please look it over first.",
  unauthorized: "Please sign in again.",
  answer_forbidden: "You can only approve or deny this as it stands.",
  too_many_turns: "Too many of your chats are busy. Please wait for one to finish.",
  scheduler_busy: BUSY,
  scheduler_closed: BUSY,
  model_rate_limit: BUSY,
  model_context_overflow: "This chat has grown too long. Please start a new one.",
};

export function explain({ code, message }) {
  if (code === "guard_refused") return message; // a guard writes for the customer
  return PROBLEMS[code] ?? "Sorry, something went wrong on our side.";
}
