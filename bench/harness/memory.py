"""What a process holds and has used, from Linux's /proc."""

import asyncio
import os
from collections.abc import Awaitable
from pathlib import Path


def resident(pid: int | str = "self") -> float:
    """In MB."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_seconds(pid: int | str = "self") -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


async def growth(work: Awaitable[object]) -> float:
    """How far this process's resident memory rises during some work, in MB."""
    task, before = asyncio.ensure_future(work), resident()
    peak = before
    while not task.done():
        await asyncio.wait([task], timeout=0.01)
        peak = max(peak, resident())
    task.result()
    return peak - before
