"""What the host runs with the engine's exec call: it hands its two streams to the bridge.

No byte of the link passes through this process. It stays only because the engine ends the stream when
it exits. It imports the C socket module alone, which starts several times sooner than the full one.
"""

import _socket
import os
import sys
import time

from hutch_bridge import layout

PATIENCE = 30


def _ints(values: tuple[int, ...]) -> bytes:
    return b"".join(value.to_bytes(4, sys.byteorder) for value in values)


def main() -> None:
    deadline = time.monotonic() + PATIENCE
    while True:
        bridge = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        if bridge.connect_ex(layout.SOCKET) == 0:
            break
        bridge.close()
        if time.monotonic() > deadline:
            sys.exit(f"the bridge did not start listening within {PATIENCE} s")
        time.sleep(0.002)
    enclosed = {_socket.SCM_RIGHTS: (0, 1), _socket.SCM_CREDENTIALS: (os.getpid(), os.getuid(), os.getgid())}
    bridge.sendmsg([b"\0"], [(_socket.SOL_SOCKET, kind, _ints(values)) for kind, values in enclosed.items()])
    os.dup2(bridge.fileno(), 0)
    os.dup2(2, 1)
    # `cat` waits for the bridge to hang up in a tenth of Python's memory.
    os.execvp("cat", ["hutch-relay"])
