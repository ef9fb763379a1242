"""The program that remembers what /workspace held at the start, and reports what has changed since.

It runs as root in a process of its own, and needs no git. Its imports are few, as every `close` waits for it.
"""

from __future__ import annotations

import os
import struct
import sys

from hutch_bridge import layout
from hutch_bridge.workspace.baseline import Baseline, read

FOLDER = "/workspace"
STORE = f"{layout.STATE}/workspace"

# A change is this, and then its path, its old content and its new: their three sizes, and git's two modes.
HEADER = struct.Struct("!HQQII")
MAX_CHANGES = 200_000
TOO_LARGE = 3
NO_BASELINE = 4


def remember_image() -> None:
    """Take the baseline for sandboxes that have no workspace. The build does it, so a load need not."""
    Baseline(os.fsencode(FOLDER), STORE).take_all()


def main() -> None:
    action, baseline = sys.argv[1], Baseline(os.fsencode(FOLDER), STORE)
    if action == "take":
        import json

        order = json.load(sys.stdin.buffer)
        rules = {os.fsencode(folder): os.fsencode(text) for folder, text in order["rules"].items()}
        baseline.take(map(os.fsencode, order["files"]), rules)
    elif action == "take-all":
        baseline.take_all()
    elif action == "settle":
        baseline.load()
        baseline.settle()
    elif baseline.load() or action == "report-any":
        _report(baseline, int(sys.argv[2]))
    else:
        sys.exit(NO_BASELINE)
    # Freeing the index takes as long as loading it did.
    sys.stdout.flush()
    os._exit(0)


def _report(baseline: Baseline, limit: int) -> None:
    found = baseline.changes()
    sizes: dict[bytes, int] = {}
    for path, old, status in found:
        top = path.partition(b"/")[0]
        size = HEADER.size + len(path) + (old[2] if old else 0) + (status.st_size if status else 0)
        sizes[top] = sizes.get(top, 0) + size
    if sum(sizes.values()) > limit or len(found) > MAX_CHANGES:
        sys.stderr.buffer.write(max(sizes, key=sizes.__getitem__))
        sys.exit(TOO_LARGE)
    for path, old, status in found:
        before = baseline.content(old) if old else b""
        mode, after = read(baseline.root + b"/" + path) if status else (0, b"")
        header = HEADER.pack(len(path), len(before), len(after), old[0] if old else 0, mode)
        sys.stdout.buffer.writelines([header, path, before, after])
