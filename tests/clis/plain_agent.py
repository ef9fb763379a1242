"""An ACP agent with none of the protocol's options. It repeats what it is told."""

import json
import os
import signal
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(news, **fields):
    send(method="session/update", params={"sessionId": "only", "update": {"sessionUpdate": news, **fields}})


for line in sys.stdin:
    request = json.loads(line)
    result = {"protocolVersion": 1, "sessionId": "only"}
    if request["method"] == "session/prompt":
        text = request["params"]["prompt"][0]["text"]
        if text == "Crash":
            update("tool_call", toolCallId="1", title="make", kind="execute", status="in_progress")
            os.kill(os.getpid(), signal.SIGKILL)
        update("agent_message_chunk", content={"type": "text", "text": text})
        result = {"stopReason": "cancelled" if text == "Give up" else "end_turn"}
    if "id" in request:
        send(id=request["id"], result=result)
