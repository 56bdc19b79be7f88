// Sends a task on each binding, streaming and not, and prints the receipts of the refusals.
import { AgentCard, SendMessageRequest } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";

const receipts = [];
for (const [protocolBinding, path] of [["JSONRPC", "/"], ["HTTP+JSON", "/rest"]]) {
  const card = AgentCard.fromJSON({
    name: "worker",
    capabilities: { streaming: true },
    supportedInterfaces: [{ url: process.argv[2] + path, protocolBinding, protocolVersion: "1.0" }],
  });
  const client = await new ClientFactory().createFromAgentCard(card);
  const request = SendMessageRequest.fromJSON({
    message: { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text: "touch a" }] },
  });
  for (const send of [() => client.sendMessage(request), () => client.sendMessageStream(request).next()]) {
    await send().catch((error) => receipts.push((error.data?.[0]?.metadata ?? error.metadata).treeship_receipt));
  }
}
console.log(JSON.stringify(receipts));
