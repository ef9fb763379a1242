"""Many agents in one process, each running a tool turn."""

import asyncio
import gc
import sys

from bench.harness import memory
from bench.harness.programs import container_of, docker
from bench.harness.rows import Row, reaches, under
from bench.harness.stopwatch import Stopwatch, require
from hutch import Agent

SAMPLED = 5
IDLE_SECONDS = 3


async def bridge_and_relay(agent):
    """Their process ids on the host."""
    table = await docker("top", await container_of(agent.sandbox_id), "-o", "pid,comm")
    found = [pid for pid, name, *_ in map(str.split, table.splitlines()) if name in ("hutch-bridge", "cat")]
    require(len(found) == 2, f"a bridge and a relay are among {table}")
    return found


async def run(rig):
    count, spec = rig.size(100, 5), rig.spec()

    async def work():
        agent = await Agent.load(spec)
        return agent, await agent.prompt("shell 1")

    # What the first agent costs is mostly imports, which no other pays for again.
    first, _ = await work()
    await first.close()
    gc.collect()
    before = memory.resident()
    with Stopwatch() as watch:
        outcomes = await asyncio.gather(*(work() for _ in range(count)), return_exceptions=True)
    for failure in [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        print(repr(failure), file=sys.stderr)
        outcomes.remove(failure)
    agents = [agent for agent, _ in outcomes]
    done = sum(result.text == "Done." for _, result in outcomes)
    yield Row(f"{count} at once: those that finish", done, target=reaches(count), unit="agents")
    yield Row(f"{count} at once: load and turn, for all", watch.seconds)

    gc.collect()
    grown = (memory.resident() - before) / count
    yield Row("the host's memory, for each idle agent", grown, target=under(2), unit="MB")
    inside = [pid for agent in agents[:SAMPLED] for pid in await bridge_and_relay(agent)]
    held = sum(map(memory.resident, inside)) / SAMPLED
    yield Row("the bridge's and relay's memory, for each sandbox", held, target=under(30), unit="MB")

    def used():
        return memory.cpu_seconds() / count + sum(map(memory.cpu_seconds, inside)) / SAMPLED

    spent = used()
    await asyncio.sleep(IDLE_SECONDS)
    share = (used() - spent) / IDLE_SECONDS * 100
    yield Row(
        "CPU of the host, bridge and relay, for each idle agent",
        share,
        target=under(0.01),
        unit="% of a core",
    )
    await asyncio.gather(*map(Agent.close, agents))
