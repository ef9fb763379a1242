"""Five branches try a task at once, from one checkpoint, and the shortest answer that works is kept.

python examples/best_of_five.py agents/hello.json
"""

import asyncio
import sys

from hutch import Agent, Checkpoint

CHECK = "python3 -c 'from leap import is_leap as f; assert f(2000) and f(2024) and not f(1900)'"


async def attempt(agent: Agent, start: Checkpoint) -> str | None:
    async with agent.branch(start) as branch:
        await branch.prompt("Write it now, in leap.py, as briefly as you can.", budget={"modelCalls": 10})
        if (await branch.sandbox.exec(CHECK)).exit_code != 0:
            return None
        return await branch.sandbox.read_file("leap.py")


async def main(spec: str) -> None:
    async with Agent.load(spec) as agent:
        await agent.prompt("We need is_leap(year) in Python. Think about the rules, and write nothing yet.")
        start = await agent.checkpoint("planned")
        attempts = await asyncio.gather(*(attempt(agent, start) for _ in range(5)))
    working = [code for code in attempts if code]
    print(f"{len(working)} of 5 work.")
    print(min(working, key=len, default=""))


asyncio.run(main(sys.argv[1]))
