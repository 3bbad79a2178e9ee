// Sends one message with the AG-UI client, answers its interrupt, and prints what the client made of each response.
import { HttpAgent } from "@ag-ui/client";

const { URL: url, TOKEN: token, TEXT: text, ANSWER: answer } = process.env;
const agent = new HttpAgent({ url: `${url}/v1/ag-ui/triage`, threadId: "t", headers: { Authorization: `Bearer ${token}` } });

async function respond(parameters) {
  const seen = { steps: [], transfers: [], interrupts: [] };
  await agent.runAgent(parameters, {
    onStepStartedEvent: ({ event }) => void seen.steps.push(event.stepName),
    onCustomEvent: ({ event }) => void (event.name === "handrail.transfer" && seen.transfers.push(event.value.to_agent)),
    onRunStartedEvent: ({ event }) => void (seen.run = event.metadata.run),
    onRunFinishedEvent: ({ event }) => void (seen.interrupts = event.outcome.interrupts ?? []),
  });
  return seen;
}

agent.addMessage({ id: "m1", role: "user", content: text });
const first = await respond({});
const payload = answer === "watch" ? {} : { approved: answer === "approve" };
const second = await respond({ resume: first.interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload })) });
agent.addMessage({ id: "m2", role: "user", content: "Thanks" });
await respond({});
console.log(JSON.stringify({ first, second, messages: agent.messages }));
