// The tools of mcp_agent.py on the TypeScript SDK: at /mcp, and over the older transport at /sse.
const { randomUUID } = require("node:crypto");
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { SSEServerTransport } = require("@modelcontextprotocol/sdk/server/sse.js");
const { StreamableHTTPServerTransport } = require("@modelcontextprotocol/sdk/server/streamableHttp.js");
const express = require("express");
const { z } = require("zod");

const sessions = new Map();
const saying = (text) => ({ content: [{ type: "text", text }] });

async function serve(transport) {
  const tools = new McpServer({ name: "tools", version: "1" });
  const inputSchema = { a: z.number(), b: z.number() };
  tools.registerTool("add", { inputSchema }, ({ a, b }) => saying(`${a + b}`));
  tools.registerTool("wipe", {}, () => saying("wiped"));
  tools.registerTool("greet", {}, async ({ requestId }) => {
    const requestedSchema = { type: "object", properties: { name: { type: "string" } } };
    const question = { message: "Who is there?", requestedSchema };
    const { content } = await tools.server.elicitInput(question, { relatedRequestId: requestId });
    return saying(`hello ${content.name}`);
  });
  await tools.connect(transport);
  return transport;
}

function newSession() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
  });
  return serve(transport);
}

express()
  .all("/mcp", async (request, response) => {
    const transport = sessions.get(request.get("mcp-session-id")) ?? (await newSession());
    await transport.handleRequest(request, response);
  })
  .get("/sse", async (_, response) => {
    const transport = new SSEServerTransport("/messages", response);
    sessions.set(transport.sessionId, transport);
    await serve(transport);
  })
  .post("/messages", (request, response) => {
    const transport = sessions.get(request.query.sessionId);
    return transport ? transport.handlePostMessage(request, response) : response.sendStatus(404);
  })
  .listen(process.env.PORT, "127.0.0.1");
