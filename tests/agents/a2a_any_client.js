// a2a_any_client.py, with the JavaScript SDK. Usage: URL...
const assert = require("node:assert/strict");
const { randomUUID } = require("node:crypto");
const { SendMessageRequest } = require("@a2a-js/sdk");
const { ClientFactory, JsonRpcTransportFactory, RestTransportFactory } = require("@a2a-js/sdk/client");

async function use(url, Transport) {
  const client = await new ClientFactory({ transports: [new Transport()] }).createFromUrl(url);
  const messageId = randomUUID();
  const send = (text) => {
    const message = { messageId, role: "ROLE_USER", parts: [{ text }] };
    return client.sendMessage(SendMessageRequest.fromJSON({ message }));
  };
  const { id } = await send("hello");
  assert.equal((await send("hello")).id, id);
  await assert.rejects(send("other"), /message_id_reused/);
  for (let asked = 0; asked < 4; asked++) assert.equal((await client.getTask({ id })).id, id);
}

for (const url of process.argv.slice(2)) {
  [JsonRpcTransportFactory, RestTransportFactory].forEach((Transport) => use(url, Transport));
}
