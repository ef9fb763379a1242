"""Taking an agent from a pool, and then getting an answer from its CLI."""

import asyncio

from bench.harness import bare
from bench.harness.rows import Row, at_most
from bench.harness.stopwatch import race, timed, timed_blocking
from hutch import Agent, Pool, sync


async def run(rig):
    spec, image, count = rig.spec(), await rig.snapshot(), rig.size(10, 2)

    async def take(pool):
        agent = await pool.acquire()
        await agent.get_messages()
        return agent

    def take_blocking(pool):
        agent = pool.acquire()
        agent.get_messages()
        return agent

    def with_refill(contender):
        """A refill must not run in another contender's time."""

        async def settled():
            seconds = await contender()
            while not (pool.ready and blocking_pool.ready):
                await asyncio.sleep(0.02)
            return seconds

        return settled

    with sync.Pool(spec) as blocking_pool:
        async with Pool(spec) as pool:
            contenders = {
                "async": with_refill(timed(lambda: take(pool), Agent.close)),
                "sync": with_refill(timed_blocking(lambda: take_blocking(blocking_pool), sync.Agent.close)),
                "bare": bare.start(rig, image),
            }
            took = await race(contenders, rig.rounds(5), warm_up=False)
    yield Row("`pool.acquire()`", took["async"], bare.NAME, took["bare"], at_most(1 / 50))
    yield Row("`pool.acquire()`, sync", took["sync"], bare.NAME, took["bare"], at_most(1 / 50))

    async with Pool(spec, size=count) as pool:
        seconds = await timed(lambda: asyncio.gather(*(take(pool) for _ in range(count))))()
    yield Row(f"`pool.acquire()`, {count} at once", seconds)
