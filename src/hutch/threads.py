"""Blocking calls from async code, and work that must not be left half done."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Run a call in a thread of its own. In a pool, a few long calls would hold up every other agent."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, name="hutch", daemon=True).start()
    return asyncio.wrap_future(result)


async def finish_in_thread(call: Callable[[], T]) -> T:
    return await finish(in_thread(call))


async def finish(work: Awaitable[T]) -> T:
    """See the work to its end. If the caller is cancelled meanwhile, that takes effect afterwards."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()
        raise
