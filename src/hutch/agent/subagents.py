"""Runs sub-agents. Each is a record in its leader's ledger and a sandbox with a key, so a resume finds it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import logging
from typing import TYPE_CHECKING

from hutch.agent.delegation import SubagentTool, variables_read
from hutch.agent.kit import Kit
from hutch.errors import HutchError, TurnError
from hutch.events import SubagentEvent
from hutch.ledger import Change
from hutch.ledger.rows import Json
from hutch.output import Shape
from hutch.spec.reading import as_spec
from hutch.threads import finish
from hutch.tools import ToolError
from hutch.turn import TurnResult

if TYPE_CHECKING:
    from hutch.agent.parts import Parts

MAX_DEPTH = 3
MAX_RUNNING = 16  # under one top agent
MAX_PER_TURN = 100
logger = logging.getLogger("hutch")


@dataclasses.dataclass
class _Child:
    record: Json
    task: asyncio.Task[None] = dataclasses.field(init=False)
    parts: Parts | None = None
    aborted: bool = False


class Subagents:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._session = parts.session
        self._running: dict[str, _Child] = {}
        self._all_running: set[str] = parts.leader.subagents._all_running if parts.leader else set()
        self._depth: int = parts.leader.subagents._depth + 1 if parts.leader else 0
        self._this_turn = 0
        self._may_have_records = bool(parts.session.row.last_seq)

    async def restore(self, *, abort: bool) -> None:
        for task_id, record in (await self._records()).items():
            if "text" not in record:
                self._start(task_id, record).aborted = abort and not record["detached"]
            elif stray := await self._session.ledger.with_key(self._key(task_id)):
                self._session.spawn(self._close_stray(stray.id))

    async def knows(self, task_id: str) -> bool:
        return await self._record(task_id) is not None

    async def begin(self, tool: SubagentTool, message: str, tool_call_id: str, task_id: str) -> None:
        if self._depth >= MAX_DEPTH:
            raise ToolError(f"Sub-agents can be nested only {MAX_DEPTH} deep. Do this yourself.")
        if len(self._all_running) >= MAX_RUNNING or self._this_turn >= MAX_PER_TURN:
            raise ToolError(
                f"At most {MAX_RUNNING} sub-agents can run at once, and {MAX_PER_TURN} in a turn."
            )
        self._this_turn += 1
        self._may_have_records = True
        record = {"tool": tool.name, "tool_call_id": tool_call_id, "message": message, "forwarded": 0}
        record |= {"budget": tool.budget, "output": tool.shape and tool.shape.schema}
        self._start(task_id, record | {"background": tool.background, "detached": tool.detached})
        await self._save(task_id, self._running[task_id].record)

    async def answer(self, task_id: str) -> str:
        """What the call that began a task returns."""
        record = await self._record(task_id)
        if record and record["background"]:
            return f"Started as task {task_id}. Use task_status to look, and task_result to wait for it."
        return await self.result(task_id)

    async def result(self, task_id: str) -> str:
        if child := self._running.get(task_id):
            await asyncio.wait([child.task])
        record = await self._record(task_id)
        if not record or "text" not in record:
            raise ToolError(f"There is no task {task_id[:100]}.")
        if record["is_error"]:
            raise ToolError(record["text"])
        return str(record["text"])

    async def status(self) -> list[Json]:
        def state(record: Json) -> str:
            return "running" if "text" not in record else "failed" if record["is_error"] else "done"

        found = [
            (task_id, record) for task_id, record in (await self._records()).items() if record["background"]
        ]
        return [
            {"task_id": task_id, "tool": record["tool"], "status": state(record)} for task_id, record in found
        ]

    async def abort(self, *, background: bool = True, detached: bool = False) -> None:
        """Abort the sub-agents that a call waits for and, as asked, the others. Wait for their end."""
        chosen = [
            child
            for child in self._running.values()
            if (background or not child.record["background"]) and (detached or not child.record["detached"])
        ]
        for child in chosen:
            child.aborted = True
            if child.parts:
                self._session.spawn(child.parts.abort())
        if chosen:
            await asyncio.wait([child.task for child in chosen])

    async def sweep(self) -> None:
        """The turn has ended, so no call waits any more."""
        await self.abort(background=False)
        self._this_turn = 0
        records = await self._records() if self._may_have_records else {}
        if gone := {("child", name): None for name, record in records.items() if not record["background"]}:
            await self._session.log.append(change=Change(records=gone))

    def _start(self, task_id: str, record: Json) -> _Child:
        child = self._running[task_id] = _Child(record)
        self._all_running.add(task_id)
        child.task = self._session.spawn(self._supervise(task_id, child))
        return child

    async def _supervise(self, task_id: str, child: _Child) -> None:
        try:
            try:
                text, is_error = _report(await self._work(task_id, child), typed=bool(child.record["output"]))
            except (HutchError, OSError) as error:
                self._session.require_live()
                # Only a turn's own error is the model's business: the others can name the host's paths.
                logger.warning("the sub-agent %s failed: %s", child.record["tool"], error)
                why = error if isinstance(error, TurnError) else type(error).__name__
                text, is_error = f"The sub-agent failed: {why}", True
            await self._save(task_id, {**child.record, "message": "", "text": text, "is_error": is_error})
            if child.parts:
                await child.parts.close()
        finally:
            del self._running[task_id]
            self._all_running.discard(task_id)
            if child.parts:  # if its leader is being let go of, it waits for the leader's resume
                await finish(child.parts.stop() if self._parts.stopping else child.parts.detach())

    async def _work(self, task_id: str, child: _Child) -> TurnResult:
        record, found = child.record, self._parts.toolbox.get(child.record["tool"])
        tool = found if isinstance(found, SubagentTool) else None
        parts = child.parts = await self._open(task_id, tool, abort=child.aborted)
        if child.aborted:
            await parts.abort()
            return TurnResult("aborted", "")
        shape = tool.shape if tool else Shape(record["output"]) if record["output"] else None
        turn = parts.prompt(record["message"], shape=shape, budget=record["budget"], key=task_id)
        await parts.turns.accepted()
        origin = {
            "agent": record["tool"],
            "sandbox_id": parts.session.id,
            "tool_call_id": record["tool_call_id"],
        }
        if not record.get("ended"):
            async with contextlib.aclosing(
                parts.session.log.read(record["forwarded"], follow=True)
            ) as batches:
                async for batch in batches:
                    record |= {"forwarded": batch[-1].seq, "ended": any(e.type == "turn_end" for e in batch)}
                    await self._save(
                        task_id, record, *(SubagentEvent(**origin, event=event) for event in batch)
                    )
                    if record["ended"]:
                        break
        return await turn

    async def _open(self, task_id: str, tool: SubagentTool | None, *, abort: bool) -> Parts:
        from hutch.agent import opening

        leader, key, kit = self._parts, self._key(task_id), tool.kit if tool else Kit()
        if tool and tool.branch:
            kit = Kit(leader.kit.tools + kit.tools, leader.kit.hooks + kit.hooks)
        row = await self._session.ledger.with_key(key)
        if row and row.status == "open":
            spec = row.facts["spec"]
            return await opening.resume(
                row.id,
                takeover=True,
                continue_turn=not abort,
                env=self._variables(spec),
                kit=kit,
                leader=leader,
            )
        if row:
            await opening.discard(await self._session.ledger.claim(row.id, takeover=True))
        if not tool:
            raise TurnError("its tool was not passed to resume")
        if tool.branch:
            saved = await leader.checkpoints.save(f"for {tool.name}")
            return await opening.branch(leader, saved, key, dict(tool.spec), kit=kit, leader=leader)  # type: ignore[arg-type]
        spec = as_spec(tool.spec).to_dict()
        return await opening.load(spec, key=key, env=self._variables(spec), kit=kit, leader=leader)

    async def _close_stray(self, sandbox: str) -> None:
        """The host died between a sub-agent's end and its closing."""
        from hutch.agent import opening

        await opening.discard(await self._session.ledger.claim(sandbox, takeover=True))

    def _variables(self, spec: Json) -> dict[str, str]:
        """Of the variables that the leader was given, only those that the sub-agent's spec reads."""
        read = variables_read(spec)
        return {name: value for name, value in self._session.given.items() if name in read}

    def _key(self, task_id: str) -> str:
        return f"{self._session.id}/{task_id}"

    async def _record(self, task_id: str) -> Json | None:
        return await self._session.ledger.record(self._session.id, "child", task_id)

    async def _records(self) -> dict[str, Json]:
        return await self._session.ledger.records(self._session.id, "child")

    async def _save(self, task_id: str, record: Json, *events: SubagentEvent) -> None:
        await self._session.log.append(*events, change=Change(records={("child", task_id): dict(record)}))


def _report(result: TurnResult, *, typed: bool) -> tuple[str, bool]:
    if result.status != "done":
        why = f"reached its {result.limit} limit" if result.limit else "was aborted"
        return f"The sub-agent {why}. Its last word: {result.last_reply or '(none)'}", True
    if not typed:
        return result.last_reply or "The sub-agent finished without a word.", False
    output = result.output
    return output.model_dump_json() if hasattr(output, "model_dump_json") else json.dumps(output), False
