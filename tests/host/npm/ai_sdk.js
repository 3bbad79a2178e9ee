// Sends one message with the chat that `useChat` wraps, answers any approval, and prints the messages that it built.
import { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

const { URL: url, TOKEN: token, TEXT: text, ANSWER: answer } = process.env;
const state = {
  status: "ready",
  messages: [],
  pushMessage: (message) => state.messages.push(message),
  popMessage: () => state.messages.pop(),
  replaceMessage: (place, message) => (state.messages[place] = message),
  snapshot: structuredClone,
};
let finished;
const chat = new AbstractChat({
  id: "t",
  state,
  transport: new DefaultChatTransport({ api: `${url}/v1/ai-sdk/triage`, headers: { Authorization: `Bearer ${token}` } }),
  sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  onFinish: () => finished?.(),
  onError: (error) => {
    console.error(error);
    process.exit(1);
  },
});

await chat.sendMessage({ text });
const asked = structuredClone(chat.lastMessage.parts.find((part) => part.state === "approval-requested"));
if (asked) {
  const continued = new Promise((resolve) => (finished = resolve));
  await chat.addToolApprovalResponse({ id: asked.approval.id, approved: answer === "approve" });
  await continued;
}
await chat.sendMessage({ text: "Thanks" });
console.log(JSON.stringify({ asked: asked ?? null, messages: chat.messages }));
