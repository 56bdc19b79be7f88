// Finds an agent by its card, works on a stream, and prints the status that ends it.
import { SendMessageRequest, TaskStatus } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";

const client = await new ClientFactory().createFromUrl(process.argv[2]);
const message = { messageId: crypto.randomUUID(), role: "ROLE_USER", parts: [{ text: process.argv[3] }] };
let status;
for await (const event of client.sendMessageStream(SendMessageRequest.fromJSON({ message }))) {
  status = event.payload.value.status;
}
console.log(JSON.stringify(TaskStatus.toJSON(status)));
