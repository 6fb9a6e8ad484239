// payment_client.py, for either version of the TypeScript SDK. Usage: retry|confirm 1|2
const assert = require("node:assert/strict");
const { randomUUID } = require("node:crypto");
const fs = require("node:fs");

const [story, version] = process.argv.slice(2);
const isV2 = version === "2";
const sdk = isV2
  ? require("@modelcontextprotocol/client")
  : {
      ...require("@modelcontextprotocol/sdk/client/index.js"),
      ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
      ...require("@modelcontextprotocol/sdk/types.js"),
    };

const account = (order) => `${process.env.BANK}/${order}`;
const letFinish = (order) => fs.writeFileSync(`${account(order)}.done`, "");

async function connected(use, agree) {
  const options = agree && { capabilities: { elicitation: {} } };
  const client = new sdk.Client({ name: "shopper", version: "1" }, options);
  if (agree) client.setRequestHandler(isV2 ? "elicitation/create" : sdk.ElicitRequestSchema, agree);
  const transport = new sdk.StreamableHTTPClientTransport(new URL(process.env.URL));
  await client.connect(transport);
  const result = await use(client);
  // Python's 1.x server drops its connection if a cancellation and the session's end come at once.
  await client.ping();
  await transport.terminateSession();
  await client.close();
  return result;
}

async function pay(client, order, name = "pay", options) {
  const call = { name, arguments: { order_id: order, cents: 500 } };
  const result = await client.callTool(call, ...(isV2 ? [options] : [undefined, options]));
  return result.content[0].text;
}

async function timeOut(client, order) {
  do await assert.rejects(pay(client, order, "pay", { timeout: 500 }), /timed out/i);
  while (!fs.existsSync(account(order)));
}

async function finish(client, order) {
  setTimeout(letFinish, 100, order);
  return [await pay(client, order), await pay(client, order)];
}

function retryInOneSession(order) {
  return connected(async (client) => {
    await timeOut(client, order);
    await timeOut(client, order);
    return finish(client, order);
  });
}

async function retryInNewSessions(order) {
  await connected((client) => timeOut(client, order));
  await connected((client) => timeOut(client, order));
  return connected((client) => finish(client, order));
}

async function confirm(order) {
  letFinish(order);
  const asked = [];
  const agree = (question) => {
    asked.push(question.params.message);
    return { action: "accept", content: { yes: true } };
  };
  const once = (client) => pay(client, order, "confirm_and_pay");
  const twice = async (client) => [await once(client), await once(client)];
  const receipts = [...(await connected(twice, agree)), ...(await connected(twice, agree))];
  assert.deepEqual(asked, ["Pay 500 cents?", "Are you sure?"]);
  return receipts;
}

const stories = { retry: [retryInOneSession, retryInNewSessions], confirm: [confirm] }[story];
const outcomes = stories.map(async (tell) => {
  const order = `${tell.name}-${randomUUID()}`;
  return [order, await tell(order)];
});
Promise.all(outcomes).then((all) => console.log(JSON.stringify(Object.fromEntries(all))));
