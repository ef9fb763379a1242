"""Offers one of the gateway's MCP servers on standard streams, and waits for as long as a call takes."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from hutch_bridge import layout

INTERNAL_ERROR = -32603


class Relay:
    def __init__(self, url: str) -> None:
        self._path = url.removeprefix(layout.HOST_URL)
        self._headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        self._calls: dict[Any, socket.socket] = {}
        self._printing = threading.Lock()

    def take(self, message: dict[str, Any]) -> None:
        """Messages are sent in order. Each request's reply is awaited on a thread of its own."""
        connection = http.client.HTTPConnection("127.0.0.1", layout.HOST_PORT)
        connection.request("POST", self._path, json.dumps(message), self._headers)
        if "method" in message and "id" in message:
            self._calls[message["id"]] = connection.sock
            threading.Thread(target=self._answer, args=(message, connection), daemon=True).start()
            return
        if message.get("method") == "notifications/cancelled":
            with contextlib.suppress(KeyError, OSError):  # hanging up is what stops a host tool
                self._calls.pop(message["params"]["requestId"]).shutdown(socket.SHUT_RDWR)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.getresponse().read()

    def _answer(self, request: dict[str, Any], connection: http.client.HTTPConnection) -> None:
        reason = "the server gave no answer"
        with contextlib.closing(connection):
            try:
                for message in self._messages(connection.getresponse()):
                    if "method" not in message:
                        self._calls.pop(request["id"], None)
                        if request["method"] == "initialize" and "result" in message:
                            self._headers["mcp-protocol-version"] = message["result"]["protocolVersion"]
                    self._print(message)
            except (OSError, ValueError, http.client.HTTPException) as error:
                reason = str(error)
        if self._calls.pop(request["id"], None):
            self._print(
                {"jsonrpc": "2.0", "id": request["id"], "error": {"code": INTERNAL_ERROR, "message": reason}}
            )

    def _messages(self, response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {response.read(2000).decode(errors='replace')}")
        if session := response.getheader("mcp-session-id"):
            self._headers["mcp-session-id"] = session
        if "event-stream" not in response.getheader("content-type", ""):
            yield json.load(response)
            return
        data = b""
        for line in response:
            if line.startswith(b"data:"):
                data += line[len(b"data:") :]
            elif not line.strip() and data.strip():
                yield json.loads(data)
                data = b""

    def _print(self, message: dict[str, Any]) -> None:
        with self._printing:
            print(json.dumps(message), flush=True)


def main() -> None:
    relay = Relay(sys.argv[1])
    for line in sys.stdin:
        relay.take(json.loads(line))
