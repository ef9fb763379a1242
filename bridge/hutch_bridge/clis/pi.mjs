// The part of hutch that runs inside Pi.

const CONTINUE = "hutch-continue";
const CUT_OFF =
  "This tool call was interrupted before its result was recorded. It may have run in part or in full, " +
  "and it has not been run again. Check what it did before you repeat it.";

/** Give every tool call that lacks a result one that says what happened. */
function closeDanglingCalls(messages) {
  const answered = new Set(messages.map((message) => message.toolCallId));
  return messages.flatMap((message) => {
    if (message.role !== "assistant" || ["error", "aborted"].includes(message.stopReason)) return [message];
    const dangling = message.content.filter((part) => part.type === "toolCall" && !answered.has(part.id));
    const results = dangling.map((call) => ({
      role: "toolResult",
      toolCallId: call.id,
      toolName: call.name,
      content: [{ type: "text", text: CUT_OFF }],
      isError: true,
      timestamp: message.timestamp,
    }));
    return [message, ...results];
  });
}

export default function hutch(pi) {
  // The cache is Pi's own: the agent's programs should not inherit it.
  delete process.env.NODE_COMPILE_CACHE;

  // Pi has no command to go on with a run. A message starts one, and is hidden from the model below.
  pi.registerCommand(CONTINUE, {
    description: "Go on with an interrupted run",
    handler: async () => {
      pi.sendMessage({ customType: CONTINUE, content: "", display: false }, { triggerTurn: true });
    },
  });

  pi.on("context", async ({ messages }) => ({
    messages: closeDanglingCalls(messages.filter((message) => message.customType !== CONTINUE)),
  }));
}
