// The list of conversations.

import * as api from "./api.js";
import { byId, copyOf, setText } from "./view.js";
import { explain } from "./words.js";

const [drawer, list, older, error] = ["chats", "threads", "older", "chats-error"].map(byId);
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
let pageCount = 1;
let [asked, drawn] = [0, 0]; // so that a slow answer cannot bring back an older list
let undeleted = null; // a deletion that was refused, until its cause has passed

async function remove(threadId, title) {
  if (!confirm(`Delete “${title}”? This does not undo any refund that was made in it.`)) return;
  undeleted = null;
  try {
    await api.deleteThread(threadId);
  } catch (problem) {
    if (problem.code !== "unknown_thread") undeleted = { threadId, problem };
  }
  document.dispatchEvent(new Event("threaddeleted"));
  await showThreads();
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

// Rows that are in their places are left alone, so that a click or the focus outlives an update.
function draw(threads, hasOlder) {
  const focused = document.activeElement;
  const [before, rows] = [[...list.children], threads.map(rowOf)];
  const place = [...before, older].findIndex((each) => each.contains(focused));
  for (const row of before) if (!rows.includes(row)) row.remove();
  rows.forEach((row, index) => list.children[index] === row || list.insertBefore(row, list.children[index]));
  older.hidden = !hasOlder;
  if (place < 0) return;
  if (focused.checkVisibility()) focused.focus({ preventScroll: true });
  else ((rows[place] ?? rows.at(-1))?.querySelector("a") ?? list).focus();
}

export async function showThreads() {
  const [number, pages] = [++asked, []];
  try {
    do pages.push(await api.readThreads(pages.at(-1)?.nextCursor));
    while (pages.length < pageCount && pages.at(-1).nextCursor);
    const { threadId, problem: { code } = {} } = undeleted ?? {};
    if (code === "unreachable" || (code === "thread_busy" && !(await api.readTurn(threadId)).turn?.lastEventId)) {
      undeleted = null;
    }
  } catch (problem) {
    if (number > drawn) setText(error, explain(problem));
    return;
  }
  if (number < drawn) return;
  drawn = number;
  draw(pages.flatMap((page) => page.threads), pages.at(-1).nextCursor);
  setText(error, undeleted ? `Not deleted. ${explain(undeleted.problem)}` : "");
}

older.addEventListener("click", () => {
  pageCount += 1;
  showThreads();
});
// Modal, so that neither a tap nor the keyboard reaches what is behind it.
byId("show-chats").addEventListener("click", () => {
  drawer.showModal();
  showThreads();
});
drawer.addEventListener("click", ({ target }) => target.matches("dialog, #close") && drawer.close());
addEventListener("resize", () => byId("show-chats").checkVisibility() || drawer.close());

const refresh = () => !document.hidden && list.checkVisibility() && showThreads();
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, api.CHECK_EVERY_MS);
