// An MCP server with the tools, resources and prompts that the official conformance suite asks for.
const { randomUUID } = require("node:crypto");
const { setTimeout: pause } = require("node:timers/promises");
const { createMcpExpressApp } = require("@modelcontextprotocol/sdk/server/express.js");
const { Server } = require("@modelcontextprotocol/sdk/server/index.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const types = require("@modelcontextprotocol/sdk/types.js");

// The suite does not decode images or sounds.
const BYTES = Buffer.from("sample").toString("base64");
const text = (text) => ({ type: "text", text });
const image = { type: "image", data: BYTES, mimeType: "image/png" };
const embedded = (uri) => ({ type: "resource", resource: { uri, mimeType: "text/plain", text: "inside" } });
const saying = (...content) => ({ content });

async function elicit(extra, properties) {
  const params = { message: "Please fill this in.", requestedSchema: { type: "object", properties } };
  const answer = await extra.sendRequest({ method: "elicitation/create", params }, types.ElicitResultSchema);
  return saying(text(JSON.stringify(answer)));
}

async function notify(extra, method, each) {
  for (const params of each) {
    await extra.sendNotification({ method, params });
    await pause(50);
  }
  return saying(text("done"));
}

const choices = ["one", "two", "three"];
const titled = choices.map((choice) => ({ const: choice, title: choice }));

const TOOLS = {
  test_simple_text: () => saying(text("plain")),
  test_image_content: () => saying(image),
  test_audio_content: () => saying({ type: "audio", data: BYTES, mimeType: "audio/wav" }),
  test_embedded_resource: () => saying(embedded("test://embedded-resource")),
  test_multiple_content_types: () => saying(text("mixed"), image, embedded("test://mixed")),
  test_error_handling: () => ({ ...saying(text("failed")), isError: true }),
  test_tool_with_logging: (extra) =>
    notify(extra, "notifications/message", choices.map((data) => ({ level: "info", data }))),
  test_tool_with_progress(extra) {
    const step = (progress) => ({ progressToken: extra._meta.progressToken, progress, total: 100 });
    return notify(extra, "notifications/progress", [0, 50, 100].map(step));
  },
  async test_sampling(extra, { prompt }) {
    const params = { messages: [{ role: "user", content: text(prompt) }], maxTokens: 100 };
    const request = { method: "sampling/createMessage", params };
    return saying((await extra.sendRequest(request, types.CreateMessageResultSchema)).content);
  },
  test_elicitation: (extra) => elicit(extra, { username: { type: "string" }, email: { type: "string" } }),
  test_elicitation_sep1034_defaults: (extra) =>
    elicit(extra, {
      name: { type: "string", default: "John Doe" },
      age: { type: "integer", default: 30 },
      score: { type: "number", default: 95.5 },
      status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
      verified: { type: "boolean", default: true },
    }),
  test_elicitation_sep1330_enums: (extra) =>
    elicit(extra, {
      untitledSingle: { type: "string", enum: choices },
      titledSingle: { type: "string", oneOf: titled },
      legacyEnum: { type: "string", enum: choices, enumNames: choices },
      untitledMulti: { type: "array", items: { type: "string", enum: choices } },
      titledMulti: { type: "array", items: { anyOf: titled } },
    }),
  async test_reconnection(extra) {
    extra.closeSSEStream?.();
    await pause(100);
    return saying(text("resumed"));
  },
  json_schema_2020_12_tool: () => saying(text("valid")),
};

const SCHEMA = {
  $schema: "https://json-schema.org/draft/2020-12/schema",
  type: "object",
  $defs: { address: { type: "object", properties: { city: { type: "string" } } } },
  properties: { address: { $ref: "#/$defs/address" } },
  additionalProperties: false,
};

const PROMPTS = {
  test_simple_prompt: () => text("simple"),
  test_prompt_with_arguments: ({ arg1, arg2 }) => text(`${arg1} and ${arg2}`),
  test_prompt_with_embedded_resource: ({ resourceUri }) => embedded(resourceUri),
  test_prompt_with_image: () => image,
};

const described = (name) => ({ name, description: name });
const schemaOf = (name) => (name.startsWith("json_schema") ? SCHEMA : { type: "object" });
const contentOf = (uri) => (uri.endsWith("binary") ? { blob: BYTES } : { text: uri });

const HANDLERS = {
  ListTools: () => ({ tools: Object.keys(TOOLS).map((name) => ({ ...described(name), inputSchema: schemaOf(name) })) }),
  CallTool: (params, extra) => TOOLS[params.name](extra, params.arguments),
  ListPrompts: () => ({ prompts: Object.keys(PROMPTS).map(described) }),
  GetPrompt: (params) => ({ messages: [{ role: "user", content: PROMPTS[params.name](params.arguments) }] }),
  ListResources: () => ({ resources: [{ ...described("text"), uri: "test://static-text" }] }),
  ReadResource: ({ uri }) => ({ contents: [{ uri, mimeType: "text/plain", ...contentOf(uri) }] }),
  Subscribe: () => ({}),
  Unsubscribe: () => ({}),
  Complete: () => ({ completion: { values: [] } }),
};

// Keeps every event, so that a client can resume a stream.
function eventStore() {
  const events = [];
  return {
    storeEvent: async (stream, message) => `${events.push({ stream, message }) - 1}`,
    async replayEventsAfter(last, { send }) {
      const { stream } = events[last];
      for (const [id, event] of events.entries()) {
        if (id > last && event.stream === stream) await send(`${id}`, event.message);
      }
      return stream;
    },
  };
}

const sessions = new Map();

async function newSession() {
  const capabilities = { tools: {}, prompts: {}, resources: { subscribe: true }, logging: {}, completions: {} };
  const server = new Server({ name: "conformance", version: "1" }, { capabilities });
  for (const [name, handle] of Object.entries(HANDLERS)) {
    server.setRequestHandler(types[`${name}RequestSchema`], ({ params }, extra) => handle(params, extra));
  }
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
    eventStore: eventStore(),
    retryInterval: 100,
  });
  await server.connect(transport);
  return transport;
}

createMcpExpressApp()
  .all("/mcp", async (request, response) => {
    const transport = sessions.get(request.get("mcp-session-id")) ?? (await newSession());
    await transport.handleRequest(request, response, request.body);
  })
  .listen(process.env.PORT, "127.0.0.1");
