import { useState } from "react";
import { createRoot } from "react-dom/client";
import { Chat } from "./Chat.jsx";

// A real application gives its signed-in user a token. This one asks for it, so that none is built into the page.
function App() {
  const [access, setAccess] = useState(null);
  if (access) return <Chat {...access} />;
  return (
    <form action={(form) => setAccess({ agent: form.get("agent"), token: form.get("token").trim() })}>
      <input name="agent" aria-label="Entry agent" defaultValue="triage" required />
      <input name="token" aria-label="Token" placeholder="Token" type="password" required autoFocus />
      <button>Start</button>
    </form>
  );
}

createRoot(document.getElementById("root")).render(<App />);
