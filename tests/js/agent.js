// An agent on @a2a-js/sdk. "work NAME" adds to a file until it is cancelled, and "deaf NAME" even
// then. Anything else is answered at once. A task belongs to the bearer token that started it.
import { appendFileSync, existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { AgentCard, Message, Task, TaskStatusUpdateEvent } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
import { agentCardHandler, jsonRpcHandler, restHandler } from "@a2a-js/sdk/server/express";
import express from "express";

const [port, effects] = process.argv.slice(2);
const cancelled = new Set();

const executor = {
  async execute({ taskId, contextId, userMessage }, bus) {
    const [behaviour, name] = userMessage.parts[0].content.value.split(" ");
    const status = (state) => ({ taskId, contextId, status: { state: `TASK_STATE_${state}` } });
    const history = [Message.toJSON(userMessage)];
    bus.publish(AgentEvent.task(Task.fromJSON({ id: taskId, ...status("WORKING"), history })));
    const goesOn = () => behaviour === "deaf" || (behaviour === "work" && !cancelled.has(taskId));
    do {
      appendFileSync(`${effects}/${name}`, "x");
      await sleep(20);
    } while (goesOn() && !existsSync(`${effects}/${name}.go`));
    const end = status(cancelled.has(taskId) ? "CANCELED" : "COMPLETED");
    bus.publish(AgentEvent.statusUpdate(TaskStatusUpdateEvent.fromJSON(end)));
    bus.finished();
  },
  async cancelTask(taskId) {
    cancelled.add(taskId);
  },
};

const at = (path, protocolBinding) => ({ url: `http://localhost:${port}${path}`, protocolBinding, protocolVersion: "1.0" });
const card = AgentCard.fromJSON({
  name: "worker",
  description: "Leaves files.",
  version: "1",
  capabilities: { streaming: true },
  supportedInterfaces: [at("/", "JSONRPC"), at("/rest", "HTTP+JSON"), { ...at("", "GRPC"), url: "localhost:50051" }],
});
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), executor);
const userBuilder = async ({ headers }) => ({ isAuthenticated: true, userName: headers.authorization ?? "nobody" });
express()
  .use("/.well-known/agent-card.json", agentCardHandler({ agentCardProvider: requestHandler }))
  .use("/rest", restHandler({ requestHandler, userBuilder }))
  .use("/", jsonRpcHandler({ requestHandler, userBuilder }))
  .listen(port, "127.0.0.1");
