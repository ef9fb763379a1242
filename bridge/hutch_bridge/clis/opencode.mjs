// The part of hutch that runs inside OpenCode: it tells the bridge of tool calls, retries and finished text.

import net from "node:net";

function tell(message) {
  return new Promise((resolve, reject) => {
    let answer = "";
    const socket = net.connect(Number(process.env.HUTCH_HOOK_PORT), "127.0.0.1");
    socket.setEncoding("utf8");
    socket.on("data", (piece) => (answer += piece));
    socket.on("error", reject);
    socket.on("close", () =>
      answer ? resolve(JSON.parse(answer)) : reject(new Error("The call could not be checked, so it was not run.")),
    );
    socket.write(`${JSON.stringify(message)}\n`);
  });
}

export default async function hutch() {
  const { gated } = await tell({ kind: "loaded" });
  const retrying = new Set();
  return {
    async event({ event: { type, properties } }) {
      if (type !== "session.status") return;
      const { sessionID: session, status } = properties;
      if (status.type === "retry") {
        retrying.add(session);
        await tell({ kind: "retry", session, reason: status.message }).catch(() => {});
      } else if (retrying.delete(session)) {
        await tell({ kind: "retried", session }).catch(() => {});
      }
    },

    async "experimental.text.complete"({ sessionID: session }, { text }) {
      await tell({ kind: "said", session, length: [...text].length }).catch(() => {});
    },

    async "tool.execute.before"({ tool, callID, sessionID }, { args }) {
      if (!gated) return;
      const verdict = await tell({ kind: "call", session: sessionID, id: callID, tool, args });
      if ("block" in verdict) throw new Error(verdict.block);
      if (verdict.args) {
        for (const name of Object.keys(args)) delete args[name];
        Object.assign(args, verdict.args);
      }
    },
  };
}
