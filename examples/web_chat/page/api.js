// The service's routes. The page's URL names the thread.

const query = () => new URLSearchParams(location.search);
export const linkTo = (id) => `?chat=${encodeURIComponent(id)}`;
if (!query().get("chat")) history.replaceState(null, "", `${linkTo(crypto.randomUUID())}&new`);
export const threadId = query().get("chat");

// The service gives a new thread and a deleted one alike as empty, so the URL tells them apart.
export const isNew = () => query().has("new");
export const markBegun = () => isNew() && history.replaceState(null, "", linkTo(threadId));

export const CHECK_EVERY_MS = 2000; // for what another tab or device has done
const PATIENCE_MS = 15_000; // three of the service's keep-alives
const pathOf = (id) => `threads/${encodeURIComponent(id)}`;
const thread = pathOf(threadId);

export class Problem extends Error {
  constructor(code, status = 0) {
    super(code);
    this.code = code;
    // After anything but a refusal, the service may have acted on the request all the same.
    this.isRefusal = status >= 400 && status < 500;
  }
}

function unreachable() {
  throw new Problem("unreachable");
}

async function request(url, options) {
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS), ...options }).catch(unreachable);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Problem(error?.code ?? "unreachable", response.status);
}

const read = async (url) => (await request(url)).json().catch(unreachable);

export const readAbout = () => read("about.json");
export const readThreads = (cursor) => read(cursor ? `threads?cursor=${encodeURIComponent(cursor)}` : "threads");
export const deleteThread = (id) => request(pathOf(id), { method: "DELETE" });
export const readTurn = (id = threadId) => read(`${pathOf(id)}/turn`);
export const stopRun = () => request(`${thread}/stop`, { method: "POST" });

export async function readThread() {
  const pages = [await read(`${thread}/messages`)];
  while (pages.at(-1).nextCursor !== null) {
    try {
      pages.push(await read(`${thread}/messages?cursor=${encodeURIComponent(pages.at(-1).nextCursor)}`));
    } catch (problem) {
      if (problem.code === "thread_changed") return readThread();
      throw problem;
    }
  }
  return pages.every((page) => page.version === pages[0].version) ? pages : readThread();
}

// Without `replace`, the same text after a stop or a failure would go on from where that left off.
export const requestFor = (content, idToReplace) => ({
  runId: crypto.randomUUID(),
  messages: [{ id: idToReplace ?? crypto.randomUUID(), role: "user", content }],
  forwardedProps: { replace: Boolean(idToReplace) },
});

// The turn goes on without this response. The page follows it as it would another tab's.
export async function startRun(input) {
  const body = JSON.stringify({ threadId, messages: [], ...input });
  const response = await request("./", { method: "POST", headers: { "Content-Type": "application/json" }, body });
  response.body?.cancel().catch(() => {});
}

// Our service ends lines with LF, and puts each event on one data line.
export async function* followRun(lastEventId) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(), PATIENCE_MS);
  let timer = watch();
  const headers = { "Last-Event-ID": lastEventId };
  const response = await request(`${thread}/events`, { headers, signal: silence.signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(unreachable);
    clearTimeout(timer);
    timer = watch();
    if (done) unreachable(); // before the run's last event, so the stream was cut
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.type === "RUN_ERROR" && event.code === "internal_error") unreachable(); // the turn may live on
      if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return;
      yield event;
    }
  }
}
