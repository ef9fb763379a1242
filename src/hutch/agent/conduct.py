"""Takes one turn from its first run to its end, within its budget.

When a run ends, the reply is reviewed: by the `after_turn` hooks, against the output's shape, or by a goal's
command. A review may send it back, which starts another run in the same turn.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from hutch.agent.runs import Runner, new_run
from hutch.agent.turns import Job
from hutch.errors import ExecTimeoutError, SandboxError
from hutch.events import Event, Failure, GoalRound, SentBack, TurnEnd
from hutch.hooks import Reply
from hutch.ledger import Change
from hutch.output import Shape
from hutch.turn import Transcript

if TYPE_CHECKING:
    from hutch.agent.parts import Parts

OUTPUT_RETRIES = 2
CHECK_TIMEOUT = 3600
CHECK_OUTPUT = 8000
# The end of a test run says the most, so the end is what is kept.
CHECK = (
    f'out=$(mktemp); bash -c "$1" >"$out" 2>&1; code=$?; tail -c {CHECK_OUTPUT} "$out"; rm "$out"; exit $code'
)


class Conductor:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._session = parts.session
        self._runner = Runner(parts.session, parts.gateway)
        self._review: asyncio.Task[TurnEnd | None] | None = None
        self._limit: str | None = None

    def reach_limit(self, limit: str) -> None:
        if self._session.log.turn and not self._limit:
            self._limit = limit
            self._session.spawn(self.interrupt())

    async def interrupt(self) -> None:
        if self._review:
            self._review.cancel()
        await self._runner.abort()

    async def conduct(self, job: Job) -> TurnEnd:
        parts = self._parts
        clock = self._session.spawn(parts.spending.keep_time())
        try:
            end = await self._runs(job)
        finally:
            clock.cancel()
        limit, self._limit = self._limit, None
        if limit and end.status != "done" and not job.aborted:
            end = TurnEnd(status="budget", limit=limit)
        if end.status in ("aborted", "budget"):
            await parts.subagents.abort()
        await parts.subagents.sweep()
        await parts.toolbox.sweep()
        await parts.desk.sweep(self._session.id)
        return end

    async def _runs(self, job: Job) -> TurnEnd:
        def stopped() -> bool:
            return job.aborted or bool(self._limit)

        plan = job.row.plan
        while True:
            if "toolCalls" in plan.get("budget", {}) or self._parts.leader:
                await self._session.configure()  # the CLI must now ask before each tool
            end = await self._runner.run(plan["run"], stopped)
            reviewed = "output" in plan or "goal" in plan or "after_turn" in self._parts.kit.hook_names
            if end.status != "done" or not reviewed or "command" in plan["run"]:
                return end
            if stopped():
                return TurnEnd(status="aborted")
            self._review = self._session.spawn(self._review_reply(job))
            await asyncio.wait([self._review])
            review, self._review = self._review, None
            if review.cancelled():
                return TurnEnd(status="aborted")
            if verdict := review.result():
                return verdict

    async def _review_reply(self, job: Job) -> TurnEnd | None:
        """How the turn ends, or None if the reply was sent back."""
        plan = job.row.plan
        reply, events = await self._read(job)
        sent_back = [event.by for event in events if isinstance(event, SentBack)]
        if "after_turn" not in sent_back and (objection := await self._objection(reply, events)):
            return await self._send_back(job, "after_turn", objection)
        if "goal" in plan:
            return await self._check_goal(job, sent_back.count("goal") + 1)
        if "output" not in plan:
            return TurnEnd(status="done")
        try:
            return TurnEnd(status="done", output=(job.shape or Shape(plan["output"])).parse(reply))
        except ValueError as fault:
            if sent_back.count("output") < OUTPUT_RETRIES:
                return await self._send_back(
                    job, "output", f"That is not valid: {fault}. Reply with the JSON alone."
                )
            message = f"after {OUTPUT_RETRIES + 1} tries, the agent's output is still not valid: {fault}"
            return TurnEnd(status="failed", error=Failure(code="output", message=message))

    async def _objection(self, reply: str, events: list[Event]) -> str:
        questions = self._parts.questions
        with questions.context() as context:
            argument = Reply(**vars(context), text=reply, events=events)
            said = [
                await questions.call_hook("after_turn", h, argument)
                for h in self._parts.kit.each("after_turn")
            ]
        return "\n\n".join(text for text in said if isinstance(text, str) and text.strip())

    async def _check_goal(self, job: Job, number: int) -> TurnEnd | None:
        goal = job.row.plan["goal"]
        code, output = await self._run_check(goal["until"])
        checked = GoalRound(round=number, command=goal["until"], exit_code=code, output=output)
        if code == 0 or number >= goal["max_rounds"]:
            job.closing.append(checked)
            return TurnEnd(status="done") if code == 0 else TurnEnd(status="budget", limit="rounds")
        message = f"The goal is not met yet: `{goal['until']}` exited {code}. Its output ends:\n\n{output}"
        return await self._send_back(job, "goal", message, checked)

    async def _run_check(self, command: str, tries: int = 3) -> tuple[int, str]:
        try:
            result = await self._session.sandbox.exec(
                ["bash", "-c", CHECK, "check", command], timeout=CHECK_TIMEOUT
            )
        except ExecTimeoutError as error:
            return 124, str(error)
        except SandboxError:
            if tries == 1:
                raise
            return await self._run_check(command, tries - 1)
        return result.exit_code, result.stdout + result.stderr

    async def _send_back(self, job: Job, by: Any, message: str, *events: Event) -> TurnEnd | None:
        job.row.plan["run"] = new_run(message=message)
        await self._session.log.append(
            *events, SentBack(by=by, message=message), change=Change(turns=[job.row])
        )
        return None

    async def _read(self, job: Job) -> tuple[str, list[Event]]:
        """The last run's final reply, and the turn's events without the deltas."""
        log, transcript = self._session.log, Transcript()
        events = [event async for event in log.landmarks(job.row.after) if event.turn == job.row.number]
        start = max(
            [job.row.after, *(event.seq for event in events if event.type in ("sent_back", "tool_end"))]
        )
        async for batch in log.read(start, follow=False):
            for event in batch:
                transcript.take(event)
        transcript.take(TurnEnd(status="done"))
        return transcript.replies[-1] if transcript.replies else "", events
