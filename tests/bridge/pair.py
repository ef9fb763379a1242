"""Both ends of a link, joined in memory, with the test deciding when bytes move."""

import asyncio

from hutch_bridge.link import Link


class Pair:
    def __init__(self, handlers):
        self.to_host, self.to_bridge = bytearray(), bytearray()
        self.host = Link(self.to_bridge.extend, lambda: self.bridge.close(), {}, is_host=True)
        self.bridge = Link(self.to_host.extend, lambda: self.host.close(), handlers, is_host=False)

    async def step(self, to_host=2**30, to_bridge=2**30):
        """Deliver at most so many bytes each way, and let both ends react."""
        for link, waiting, size in (
            (self.host, self.to_host, to_host),
            (self.bridge, self.to_bridge, to_bridge),
        ):
            data = bytes(waiting[:size])
            del waiting[:size]
            link.received(data)
        await asyncio.sleep(0)

    async def settle(self, **limits):
        for _ in range(200):
            await self.step(**limits)

    async def run(self, work):
        task = asyncio.ensure_future(work)
        for _ in range(100_000):
            if task.done():
                return task.result()
            await self.step()
        raise AssertionError("the link has stalled")


def on_new_loop(work):
    """For hypothesis. Unlike `asyncio.run`, it leaves the other tests' loop in place."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work)
