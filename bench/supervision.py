"""What host tools and approval rules add to each tool call."""

import contextlib
import statistics
import timeit

from bench.harness.rows import Row, adds_under, under
from bench.harness.stopwatch import race, require, timed, timed_blocking
from hutch import Agent, sync, validate_spec

COMMAND = {"command": "cd src && git status | grep -v test; pytest -q"}


def nothing() -> str:
    """Do nothing."""
    return "nothing"


def rules(count):
    """None of them matches, so every one is tried."""
    return {"deny": [f"bash(git verb-{number} *)" for number in range(count)]}


async def run(rig):
    calls = rig.size(20, 2)

    def turn(agent, prompt):
        return timed(lambda: agent.prompt(prompt), lambda _: agent.new_session())

    async with contextlib.AsyncExitStack() as stack:
        tooled, plain, many = [
            await stack.enter_async_context(opening())
            for opening in (
                lambda: Agent.load(rig.spec(), tools=[nothing]),
                lambda: Agent.load(rig.spec()),
                lambda: Agent.load(rig.spec(approval=rules(100))),
            )
        ]
        blocking = stack.enter_context(sync.Agent.load(rig.spec(), tools=[nothing]))
        await tooled.sandbox.write_file("empty", "")
        host, own, shell = f"call {calls} nothing", f"call {calls} read empty", f"shell {calls}"
        for prompt in (host, own):
            ends = [event async for event in tooled.prompt(prompt) if event.type == "tool_end"]
            require(len(ends) == calls and not any(end.is_error for end in ends), f"`{prompt}` succeeds")
        await tooled.new_session()
        contenders = {
            "host": turn(tooled, host),
            "sync": timed_blocking(lambda: blocking.prompt(host).result(), lambda _: blocking.new_session()),
            "own": turn(tooled, own),
            "plain": turn(plain, shell),
            "many": turn(many, shell),
        }
        each = {name: seconds / calls for name, seconds in (await race(contenders, rig.rounds(15))).items()}

    for name, work in (("host", "a host tool's call"), ("sync", "a host tool's call, sync")):
        yield Row(work, each[name], "Pi's own `read`", each["own"], adds_under(0.005))
    yield Row("a shell call, under 100 rules", each["many"], "no rules", each["plain"], adds_under(0.001))
    for count, target in ((100, under(0.001)), (1000, None)):
        approval = validate_spec(rig.spec(approval=rules(count))).approval
        samples = timeit.repeat(
            lambda a=approval: a.judge("bash", COMMAND, "/workspace"), number=1, repeat=101
        )
        yield Row(
            f"judging a four-part command by {count:,} rules", statistics.median(samples), target=target
        )
