// mcp_any_client.py, with both versions of the TypeScript SDK. Usage: URL...
const assert = require("node:assert/strict");

const first = {
  ...require("@modelcontextprotocol/sdk/client/index.js"),
  ...require("@modelcontextprotocol/sdk/client/sse.js"),
  ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
  elicitation: require("@modelcontextprotocol/sdk/types.js").ElicitRequestSchema,
};
const second = { ...require("@modelcontextprotocol/client"), elicitation: "elicitation/create" };

async function use(sdk, url) {
  const isGuarded = url.endsWith("/mcp");
  const client = new sdk.Client({ name: "test", version: "1" }, { capabilities: { elicitation: {} } });
  client.setRequestHandler(sdk.elicitation, () => ({ action: "accept", content: { name: "Ada" } }));
  const Transport = isGuarded ? sdk.StreamableHTTPClientTransport : sdk.SSEClientTransport;
  await client.connect(new Transport(new URL(url)));
  const call = async (name, args = {}) => (await client.callTool({ name, arguments: args })).content[0].text;

  const names = (await client.listTools()).tools.map((tool) => tool.name);
  assert.ok(names.includes("add") && names.includes("wipe") !== isGuarded, `${url}: ${names}`);
  if (isGuarded) {
    await assert.rejects(call("wipe"), (error) => error.code === -32000 && error.data.code === "forbidden");
  }
  assert.equal(await call("add", { a: 2, b: 3 }), "5");
  assert.equal(await call("greet"), "hello Ada");
  await client.close();
}

for (const url of process.argv.slice(2)) [first, second].forEach((sdk) => use(sdk, url));
