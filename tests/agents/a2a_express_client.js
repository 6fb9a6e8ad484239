// Uses a2a_express_agent.js as the bearer of $TOKEN, over each interface in its card, and prints
// the tasks that it leaves open. Usage: URL TEXT
const assert = require("node:assert/strict");
const { randomUUID } = require("node:crypto");
const a2a = require("@a2a-js/sdk");
const sdk = require("@a2a-js/sdk/client");

const [url, text] = process.argv.slice(2);

function fetchImpl(target, init) {
  const headers = new Headers(init?.headers);
  headers.set("authorization", `Bearer ${process.env.TOKEN}`);
  return fetch(target, { ...init, headers });
}

function saying(ids) {
  const message = { messageId: randomUUID(), role: "ROLE_USER", parts: [{ text }], ...ids };
  return a2a.SendMessageRequest.fromJSON({ message });
}

async function use(client) {
  const { id, contextId } = await client.sendMessage(saying());
  assert.equal((await client.sendMessage(saying({ taskId: id, contextId }))).id, id);
  const { history } = await client.getTask({ id, historyLength: 10 });
  assert.deepEqual(history.map((message) => message.parts[0].content.value), [text, text]);

  const events = [];
  for await (const event of client.sendMessageStream(saying({ contextId }))) events.push(event);
  const streamed = { id: events[0].payload.value.id };
  const { configs } = await client.listTaskPushNotificationConfig({ taskId: streamed.id });
  assert.deepEqual(configs, []);
  assert.equal((await client.cancelTask(streamed)).status.state, a2a.TaskState.TASK_STATE_CANCELED);
  return { id, contextId };
}

async function main() {
  const card = await new sdk.DefaultAgentCardResolver({ fetchImpl }).resolve(`${url}/`);
  const options = { fetchImpl, legacyCompat: { enabled: true } };
  const transports = [new sdk.JsonRpcTransportFactory(options), new sdk.RestTransportFactory(options)];
  const tasks = [];
  for (const only of card.supportedInterfaces) {
    assert.ok(only.url.startsWith(url), only.url);
    const factory = new sdk.ClientFactory({ transports });
    const client = await factory.createFromAgentCard({ ...card, supportedInterfaces: [only] });
    assert.equal(client.protocolVersion, only.protocolVersion);
    tasks.push(await use(client));
  }
  console.log(JSON.stringify(tasks));
}

main();
