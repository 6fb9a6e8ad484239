// The JavaScript A2A SDK on Express, whose routes ignore letter case. It serves 1.0 and 0.3, as
// JSON-RPC at /rpc and as HTTP+JSON below /v1, all under $MOUNT. Every task waits for more input.
const { AgentCard, Task, TaskStatusUpdateEvent } = require("@a2a-js/sdk");
const { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } = require("@a2a-js/sdk/server");
const routes = require("@a2a-js/sdk/server/express");
const express = require("express");

const mount = process.env.MOUNT ?? "";
const base = `http://127.0.0.1:${process.env.PORT}${mount}`;
const card = AgentCard.fromJSON({
  name: "keeper",
  description: "Keeps what it is told.",
  version: "1",
  capabilities: { streaming: true, pushNotifications: true },
  supportedInterfaces: ["1.0", "0.3"].flatMap((protocolVersion) => [
    { url: `${base}/rpc`, protocolBinding: "JSONRPC", protocolVersion },
    { url: `${base}/v1`, protocolBinding: "HTTP+JSON", protocolVersion },
  ]),
});

const contexts = new Map();

function report(bus, taskId, state) {
  const update = { taskId, contextId: contexts.get(taskId), status: { state } };
  bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(update)));
  bus.finished();
}

const executor = {
  async execute({ taskId, contextId, task, userMessage }, bus) {
    contexts.set(taskId, contextId);
    const fresh = Task.fromJSON({ id: taskId, contextId, status: { state: "TASK_STATE_WORKING" } });
    bus.publish(AgentEvent.task(task ?? { ...fresh, history: [userMessage] }));
    report(bus, taskId, "TASK_STATE_INPUT_REQUIRED");
  },
  async cancelTask(taskId, bus) {
    report(bus, taskId, "TASK_STATE_CANCELED");
  },
};

const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
const legacyCompat = { enabled: true };
const options = { requestHandler, userBuilder: routes.UserBuilder.noAuthentication, legacyCompat };
const cardOptions = { agentCardProvider: requestHandler, legacyCompat };

express()
  .use(`${mount}/.well-known/agent-card.json`, routes.agentCardHandler(cardOptions))
  .use(`${mount}/rpc`, routes.jsonRpcHandler(options))
  .use(`${mount}/v1`, routes.restHandler(options))
  .listen(process.env.PORT, "127.0.0.1");
