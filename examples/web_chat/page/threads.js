// The list of conversations.

import * as api from "./api.js";
import { byId, copyOf, setText } from "./view.js";
import { explain } from "./words.js";

const [list, older, error] = ["threads", "older", "chats-error"].map(byId);
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let pageCount = 1;

async function remove(threadId, title) {
  if (!confirm(`Delete “${title}”? This does not undo any refund that was made in it.`)) return;
  try {
    await api.deleteThread(threadId);
  } catch (problem) {
    if (problem.code !== "unknown_thread") return setText(error, `Not deleted. ${explain(problem)}`);
  }
  if (threadId === api.threadId) location.replace("./");
  else await showThreads();
}

function rowOf({ threadId, title, updatedAt }) {
  const row = [...list.children].find((row) => row.dataset.id === threadId) ?? copyOf("thread");
  title ||= "Untitled";
  row.dataset.id = threadId;
  setText(row.querySelector(".title"), title);
  setText(row.querySelector("time"), dates.format(updatedAt * 1000));
  Object.assign(row.querySelector("a"), { href: api.linkTo(threadId), ariaCurrent: threadId === api.threadId });
  Object.assign(row.querySelector("button"), { ariaLabel: `Delete ${title}`, onclick: () => remove(threadId, title) });
  return row;
}

export async function showThreads() {
  const pages = [];
  try {
    do pages.push(await api.readThreads(pages.at(-1)?.nextCursor));
    while (pages.length < pageCount && pages.at(-1).nextCursor);
  } catch (problem) {
    return setText(error, explain(problem));
  }
  const focused = document.activeElement;
  list.replaceChildren(...pages.flatMap((page) => page.threads).map(rowOf));
  if (list.contains(focused)) focused.focus();
  older.hidden = !pages.at(-1).nextCursor;
  setText(error, "");
}

older.addEventListener("click", () => {
  pageCount += 1;
  showThreads();
});
byId("show-chats").addEventListener("click", showThreads);
