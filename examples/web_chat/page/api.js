// The service's routes, for the thread that the page's URL names.

if (!/^#[\w-]{1,100}$/.test(location.hash)) history.replaceState(null, "", `#${crypto.randomUUID()}`);
addEventListener("hashchange", () => location.reload());
const threadId = location.hash.slice(1);

// Worth trying again, unlike a refusal.
export class Unreachable extends Error {
  message = "The service cannot be reached.";
}

function unreachable() {
  throw new Unreachable();
}

async function request(url, options) {
  const response = await fetch(url, options).catch(unreachable);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const text = error ? `${error.message} ${error.nextAction}` : `HTTP error ${response.status}.`;
  throw response.status === 503 ? Object.assign(new Unreachable(), { message: text }) : new Error(text);
}

// Our service ends lines with LF, and puts each event on one data line.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) unreachable(); // before the run's last event, so the stream was cut
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      yield event;
      if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return;
    }
  }
}

export async function readAbout() {
  return (await request("about.json")).json().catch(unreachable);
}

export async function readThread() {
  const messages = [];
  for (let cursor = "0"; ; ) {
    const response = await request(`threads/${threadId}/messages?cursor=${cursor}`);
    const page = await response.json().catch(unreachable);
    messages.push(...page.messages);
    cursor = page.nextCursor;
    if (cursor === null) return { messages, turn: page.turn };
  }
}

export async function startRun(input) {
  const body = JSON.stringify({ threadId, runId: crypto.randomUUID(), messages: [], ...input });
  const headers = { "Content-Type": "application/json" };
  return eventsOf(await request("./", { method: "POST", headers, body }));
}

export async function rejoinRun(lastEventId) {
  const headers = { "Last-Event-ID": lastEventId };
  return eventsOf(await request(`threads/${threadId}/events`, { headers }));
}

export async function stopRun() {
  await request(`threads/${threadId}/stop`, { method: "POST" });
}
