import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";

export function Chat({ agent, token }) {
  const { messages, sendMessage, addToolApprovalResponse, status, error } = useChat({
    transport: new DefaultChatTransport({ api: `/v1/ai-sdk/${agent}`, headers: { Authorization: `Bearer ${token}` } }),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const isBusy = status === "submitted" || status === "streaming";
  const isAsking = messages.at(-1)?.parts.some((part) => part.state === "approval-requested");

  return (
    <>
      <div role="log">
        {messages.map((message) => (
          <div key={message.id} className={message.role}>
            {kept(message.parts).map((part, place) => (
              <Part key={place} part={part} answer={addToolApprovalResponse} />
            ))}
          </div>
        ))}
      </div>
      {error && <p role="alert">{error.message}</p>}
      <form action={(form) => void sendMessage({ text: form.get("text") })}>
        <input name="text" aria-label="Message" placeholder="Write a message" autoComplete="off" required autoFocus />
        <button disabled={isBusy || isAsking}>Send</button>
      </form>
    </>
  );
}

// Text is streamed before it is checked, so the host may take some back.
function kept(parts) {
  const discarded = parts.filter((part) => part.type === "data-discarded").map((part) => part.data.id);
  return parts.filter((part) => !discarded.includes(part.providerMetadata?.handrail?.id));
}

function Part({ part, answer }) {
  if (part.type === "text") return <p className="text">{part.text}</p>;
  if (part.type === "data-transfer") return <p className="note">{part.data.to_agent} took over</p>;
  if (part.type === "data-wait") return <p className="note">Passed to a member of staff</p>;
  if (part.state !== "approval-requested") return null;
  return (
    <div className="ask">
      May we call <code>{part.toolName}</code>?<pre>{JSON.stringify(part.input, null, 2)}</pre>
      <button onClick={() => answer({ id: part.approval.id, approved: true })}>Approve</button>{" "}
      <button onClick={() => answer({ id: part.approval.id, approved: false })}>Reject</button>
    </div>
  );
}
