"""A sandbox's container over its life: getting a link to it, and clearing it away."""

from __future__ import annotations

import signal
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from tenacity import AsyncRetrying, RetryCallState, wait_exponential

from hutch.drivers import Driver
from hutch.errors import EngineError, EngineUnreachableError, SandboxError
from hutch.images import bundles, marks
from hutch.ledger import Ledger, SandboxRow
from hutch.link import open_link
from hutch_bridge.link import Handler, Link, LinkLost

ATTEMPTS = 8


@dataclass
class Approach:
    """Gets a link to a container, whatever state it is in, and notes what had become of it."""

    driver: Driver
    container: str
    handlers: Mapping[str, Handler]
    patience: float = 0  # how long to wait for an engine that does not answer
    cause: str | None = None

    async def link(self, greet: Callable[[Link], Awaitable[object]], *, is_new: bool = False) -> Link:
        # A container that is dying still looks alive, and one that is being committed is paused.
        attempts = AsyncRetrying(retry=self._worth_retrying, wait=wait_exponential(0.05, max=1), reraise=True)
        self._refusals = 0
        link: Link = await attempts(self._try, greet, is_new)
        return link

    async def _try(self, greet: Callable[[Link], Awaitable[object]], is_new: bool) -> Link:
        found = None if is_new else await self.driver.container(self.container)
        if not found or not found.running:
            self.cause = self.cause or _describe_exit(found.exit_code if found else None)
            await self.driver.start(self.container)
        link = await open_link(self.driver, self.container, self.handlers)
        try:
            await greet(link)
        except BaseException:
            link.close()
            raise
        return link

    def _worth_retrying(self, state: RetryCallState) -> bool:
        error = state.outcome.exception() if state.outcome else None
        if isinstance(error, EngineUnreachableError):
            self.cause = "the engine restarted"
            return (state.seconds_since_start or 0) < self.patience
        self._refusals += 1
        paused = isinstance(error, EngineError) and "paused" in str(error)
        if paused and (state.seconds_since_start or 0) < max(self.patience, 60):
            return True
        return isinstance(error, EngineError | LinkLost) and self._refusals < (
            ATTEMPTS if self.patience else 4
        )


async def refresh_bridge(driver: Driver, container: str, version: str) -> bool:
    """Give a container this release's bridge if it has another's, and say whether it had."""
    if version == bundles.bridge_version():
        return False
    await driver.stop(container)
    with bundles.archive(bundles.bridge()) as archive:
        await driver.put(container, archive)
    return True


async def clear_away(driver: Driver, ledger: Ledger, row: SandboxRow) -> None:
    """Remove a sandbox's container and checkpoints. Branches keep what they stand on."""
    await driver.remove(row.facts["container"])
    saved = sorted(map(int, await ledger.records(row.id, "checkpoint")), reverse=True)
    for number in saved:
        await driver.remove_image(f"{marks.CHECKPOINTS}:{row.id}-{number}", even_if_used=True)
    if saved or row.facts.get("parent"):
        image = await driver.image(row.facts["image"])
        if image and not image.tags:
            await driver.remove_image(image.id)


def require_open(row: SandboxRow) -> None:
    if row.status == "closed":
        raise SandboxError(f"sandbox {row.id} is closed; only its log is left")
    if row.status == "creating":
        raise SandboxError(
            f"sandbox {row.id} " + ("is still starting" if row.owner else "never finished starting")
        )


def _describe_exit(code: int | None) -> str:
    if code and 128 < code < 160:
        return f"the sandbox was killed by {signal.Signals(code - 128).name}"
    return "the sandbox was stopped"
