"""Warm load, until the CLI has answered."""

import asyncio

from bench.harness import bare
from bench.harness.rows import Row, at_most
from bench.harness.stopwatch import Stopwatch, race
from hutch import Agent, sync


async def run(rig):
    spec, image = rig.spec(), await rig.snapshot()

    async def load(count=1):
        with Stopwatch() as watch:
            agents = await asyncio.gather(*(Agent.load(spec) for _ in range(count)))
        await asyncio.gather(*(agent.close() for agent in agents))
        return watch.seconds

    def load_blocking():
        with Stopwatch() as watch:
            agent = sync.Agent.load(spec)
        agent.close()
        return watch.seconds

    contenders = {"async": load, "sync": lambda: asyncio.to_thread(load_blocking)}
    took = await race({**contenders, "bare": bare.start_pi(rig, image)}, rig.rounds(5), warm_up=False)
    yield Row("`Agent.load`", took["async"], bare.NAME, took["bare"], at_most(1.15))
    yield Row("`Agent.load`, sync", took["sync"], bare.NAME, took["bare"], at_most(1.15))
