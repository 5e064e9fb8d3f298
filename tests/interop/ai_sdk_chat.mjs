// What useChat is without React. test_ai_sdk.py puts each test's script after this.
import * as ai from "ai";

const api = process.argv[1];
const seen = { errors: [], data: [], toolCalls: [], posts: 0, looks: [] };
let wake = () => {};

class State {
  #status = "ready";
  constructor(messages) { this.messages = messages; }
  get status() { return this.#status; }
  set status(value) { this.#status = value; wake(); }
  snapshot(value) { return structuredClone(value); }
  pushMessage(message) { this.replaceMessage(this.messages.length, message); }
  popMessage() { this.messages = this.messages.slice(0, -1); }
  replaceMessage(index, message) {
    this.messages = this.messages.toSpliced(index, 1, structuredClone(message));
    wake();
  }
}

const load = async () => (await (await fetch(new URL("threads/t/messages", api))).json()).messages;
const stopTurn = () => fetch(new URL("threads/t/stop", api), { method: "POST" });
const open = (messages = [], transport = {}) => new (class extends ai.AbstractChat {})({
  id: "t",
  state: new State(messages),
  transport: new ai.DefaultChatTransport({
    api,
    fetch: (url, init) => ((seen.posts += init.method === "POST"), fetch(url, init)),
    ...transport,
  }),
  sendAutomaticallyWhen: (chat) =>
    ai.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
    ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
  onError: (error) => seen.errors.push(error.message),
  onData: ({ type, data }) => seen.data.push([type, data]),
  onToolCall: ({ toolCall }) => void seen.toolCalls.push(toolCall),
});

let chat = open();
const until = async (isSo) => {
  while (!isSo()) await new Promise((resolve) => (wake = resolve));
};
const shows = (text) => until(() => JSON.stringify(chat.messages).includes(text));
const settled = () => until(() => ["ready", "error"].includes(chat.status));
const posting = async (answer) => {
  await answer();
  await until(() => chat.status !== "ready");
};
const approve = (id, approved = true, reason) =>
  posting(() => chat.addToolApprovalResponse({ id, approved, reason }));

// Notes what the chat shows, and what it would show after a reload.
const look = async () => {
  await settled();
  const stored = await load();
  for (const messages of [chat.messages, stored]) {
    const filled = messages.filter((message) => message.parts.length);
    if (filled.length) await ai.validateUIMessages({ messages: filled });
  }
  seen.looks.push(structuredClone({ shown: chat.messages, stored }));
};
