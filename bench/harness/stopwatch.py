"""Taking samples. A contender does the work once, and returns its figure: its set-up is not timed."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

Contender = Callable[[], Awaitable[float]]

# Slow work gets fewer rounds, so that a whole run stays short.
RACE_SECONDS = 20


async def race(contenders: Mapping[str, Contender], rounds: int, *, warm_up: bool = True) -> dict[str, float]:
    """Each one's median. They take turns, in an order that rotates, so that drift falls on all alike."""
    names = list(contenders)
    for name in names if warm_up else ():
        await contenders[name]()
    samples: dict[str, list[float]] = {name: [] for name in names}
    started = time.monotonic()
    for number in range(rounds):
        if number and (time.monotonic() - started) * (number + 1) / number > RACE_SECONDS:
            break
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(await contenders[name]())
    return {name: statistics.median(figures) for name, figures in samples.items()}


class Stopwatch:
    def __enter__(self) -> "Stopwatch":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started


def timed(
    work: Callable[[], Awaitable[Any]], then: Callable[[Any], Awaitable[object]] | None = None
) -> Contender:
    """`then` is given what the work returned, and is not timed."""

    async def contender() -> float:
        with Stopwatch() as watch:
            result = await work()
        if then:
            await then(result)
        return watch.seconds

    return contender


def timed_blocking(work: Callable[[], Any], then: Callable[[Any], object] | None = None) -> Contender:
    def in_thread() -> float:
        with Stopwatch() as watch:
            result = work()
        if then:
            then(result)
        return watch.seconds

    return lambda: asyncio.to_thread(in_thread)


def require(holds: object, claim: str) -> None:
    """A figure counts only if the work was really done."""
    if not holds:
        raise RuntimeError(f"it is not so that {claim}")
