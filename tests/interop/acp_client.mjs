// An editor made of the official ACP client. It prints what it saw, as JSON.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { Readable, Writable } from "node:stream";
import * as acp from "@agentclientprotocol/sdk";

const [cwd, program, ...args] = process.argv.slice(2);
const { agent, client } = acp.methods;
const seen = { stops: [] };

// One run of the server. `work` is given the connection; this gives the updates.
async function edit(work) {
  const server = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(server, "exit");
  const updates = [];
  let connection;
  await acp
    .client({ name: "test" })
    .onNotification(client.session.update, ({ params }) => void updates.push(params.update))
    .onRequest(client.session.requestPermission, async ({ params }) => {
      if (params.toolCall.rawInput.target === "late") {
        await connection.notify(agent.session.cancel, { sessionId: params.sessionId });
        return { outcome: { outcome: "cancelled" } };
      }
      const { optionId } = params.options.find((each) => each.kind === "allow_once");
      return { outcome: { outcome: "selected", optionId } };
    })
    .connectWith(
      acp.ndJsonStream(Writable.toWeb(server.stdin), Readable.toWeb(server.stdout)),
      async (opened) => {
        connection = opened;
        await connection.request(agent.initialize, { protocolVersion: acp.PROTOCOL_VERSION });
        await work(connection);
      },
    );
  server.stdin.end();
  seen.exit = (await exited)[0];
  return updates;
}

let sessionId;
const say = (connection, text) =>
  connection.request(agent.session.prompt, { sessionId, prompt: [{ type: "text", text }] });

seen.live = await edit(async (connection) => {
  ({ sessionId } = await connection.request(agent.session.new, { cwd, mcpServers: [] }));
  for (const text of ["read", "team", "ask"]) {
    seen.stops.push((await say(connection, text)).stopReason);
  }
  seen.error = await say(connection, "fail").catch((error) => error.code);
});
seen.loaded = await edit(async (connection) => {
  await connection.request(agent.session.load, { sessionId, cwd, mcpServers: [] });
  seen.stops.push((await say(connection, "recall")).stopReason);
});
console.log(JSON.stringify(seen));
