"""Gets SQLite's write lock back from a process that was suspended while it held it.

Ctrl-Z can land in the middle of a write. Left alone, that process would stall every other agent of the
user's, and the takeover that is meant to replace it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

WRITE_LOCK = 120  # its byte in the -shm file, as SQLite's file format fixes it


@contextlib.contextmanager
def writer_woken(shm: int) -> Iterator[None]:
    """If a suspended process holds the lock, let it run for the length of the block."""
    woken = None
    with contextlib.suppress(OSError):
        if (pid := _writer(shm)) > 0 and _is_suspended(pid):
            os.kill(pid, signal.SIGCONT)
            woken = pid
    try:
        yield
    finally:
        if woken:
            with contextlib.suppress(ProcessLookupError):
                os.kill(woken, signal.SIGSTOP)


def _writer(shm: int) -> int:
    fields = {"type": fcntl.F_WRLCK, "whence": os.SEEK_SET, "start": WRITE_LOCK, "length": 1, "pid": 0}
    layout, order = ("hhqqi4x", list(fields))
    if sys.platform == "darwin":
        layout, order = ("qqihh", ["start", "length", "pid", "type", "whence"])
    answer = fcntl.fcntl(shm, fcntl.F_GETLK, struct.pack(layout, *map(fields.get, order)))
    return int(struct.unpack(layout, answer)[order.index("pid")])


def _is_suspended(pid: int) -> bool:
    if sys.platform == "darwin":
        return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout[:1] == b"T"
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
