"""The time for which a command owns an agent: showing its turns, and leaving it in good order."""

from __future__ import annotations

import asyncio
import contextlib
import time
from argparse import Namespace
from dataclasses import asdict
from typing import Self

from hutch import inventory
from hutch.agent import work
from hutch.agent.front import Agent
from hutch.cli import interrupts
from hutch.cli.changes import show_changes
from hutch.cli.screen import DIM, GREEN, YELLOW, err, out, report
from hutch.cli.views import Reader, as_json
from hutch.cli.wording import count, dollars, elapsed, program
from hutch.errors import HutchError, OwnershipError, TurnError
from hutch.events import Event, Usage
from hutch.inventory import Backlog
from hutch.turn import Turn

EXIT_CODES = {"done": 0, "failed": 1, "budget": 3, "aborted": 130}


class Sitting:
    """Leaving `async with` stops the sandbox, or closes it for `--rm`, and says how to go on.

    Ctrl-C and a closed pipe abort the turn first. SIGTERM and SIGHUP leave it parked, as a crash would.
    """

    def __init__(self, agent: Agent, args: Namespace, *, quiet: bool = False) -> None:
        self.agent = agent
        self.quiet = quiet  # no one is watching, so only errors are worth telling
        self._json = args.json
        self._remove = getattr(args, "rm", False)
        self._reader = Reader(verbose=args.verbose)
        self._view = as_json if args.json else self._reader

    async def __aenter__(self) -> Self:
        if self._json:
            out.json({"type": "sandbox", "id": self.agent.sandbox_id})
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        agent = self.agent
        if isinstance(error, OwnershipError):
            await agent.detach()
            return
        if interrupts.terminated() and not self._remove:
            await agent.detach()
            err.line(f"Let go of the sandbox. To go on: {program()} resume {agent.sandbox_id}")
            return
        self.quiet |= isinstance(error, BrokenPipeError)
        changes: list[work.FileChange] = []
        try:
            if isinstance(error, asyncio.CancelledError | BrokenPipeError):
                await self.abort()
            if agent.spec.workspace and not self.quiet and not isinstance(error, HutchError):
                changes = await self._changes()
        finally:
            await (agent.close() if self._remove else agent.stop())
        if not self.quiet:
            self._take_leave(changes)

    async def catch_up(self, backlog: Backlog, last: Turn) -> int:
        """Show the turns that an earlier owner left unfinished, from their start."""
        async with contextlib.aclosing(self.agent.events(backlog.after, follow=True)) as events:
            async for event in events:
                if event.turn == backlog.last_turn:
                    break
                self._show(event)
        return await self.watch(last)

    async def watch(self, turn: Turn, *, bare: bool = False) -> int:
        """Show a turn to its end, and return the exit code that it earns. `bare` shows only its text."""
        started = time.monotonic()
        self._reader.begin()
        try:
            async for event in turn:
                if self._json or not (bare and event.type.startswith("tool_")):
                    self._show(event)
        except TurnError as error:
            report(error, "the turn failed: ")
            return EXIT_CODES["failed"]
        result = await turn
        if not bare:
            self._sum_up(result.status, result.usage, time.monotonic() - started)
        return EXIT_CODES[result.status]

    async def abort(self) -> None:
        busy = await inventory.backlog(self.agent.sandbox_id)
        await self.agent.abort()
        if busy and not self.quiet:
            err.line(("! aborted", YELLOW))

    def _show(self, event: Event) -> None:
        if not self.quiet:
            self._view(event)

    def _sum_up(self, status: str, usage: Usage, seconds: float) -> None:
        if self._json or self.quiet:
            return
        figures = [elapsed(seconds), count(usage.tokens, "token"), dollars(usage.cost_usd)]
        if err.terminal:
            err.line()
        mark = (f"✓ {status}", GREEN) if status == "done" else (f"! {status}", YELLOW)
        err.line(mark, (f"  {' · '.join(filter(None, figures))}", DIM))

    async def _changes(self) -> list[work.FileChange]:
        try:
            return work.summarize(await self.agent.diff())
        except HutchError as error:
            err.line((f"! the changes cannot be listed: {error}", YELLOW))
            return []

    def _take_leave(self, changes: list[work.FileChange]) -> None:
        name = self.agent.sandbox_id
        if self._json:
            if self.agent.spec.workspace:
                out.json({"type": "changes", "files": [asdict(change) for change in changes]})
            return
        if err.terminal:
            err.line()
        if changes:
            show_changes(err, changes, most=20)
        elif self.agent.spec.workspace:
            err.line("No file changed.")
        steps = [("review", f"diff {name}"), ("apply", f"apply {name}")] if changes else []
        if not self._remove:
            steps += [("go on", f'resume {name} "…"'), ("delete", f"rm {name}")]
        if steps:
            err.line(f"Sandbox {name} is {'gone; its changes are kept' if self._remove else 'stopped'}.")
            err.table([[(purpose, DIM), f"{program()} {words}"] for purpose, words in steps], indent="  ")
