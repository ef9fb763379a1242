"""A lead hands work to two specialists, each in a sandbox of its own.

python examples/lead_and_specialists.py agents/hello.json
"""

import asyncio
import sys

from pydantic import BaseModel

from hutch import Agent, as_tool, load_spec


class Review(BaseModel):
    approved: bool
    remarks: list[str]


async def main(path: str) -> None:
    spec = load_spec(path).to_dict()
    coder = as_tool(
        {**spec, "name": "coder", "instructions": "Write and try the code, then reply with it."},
        description="Have a function written and tried out.",
        budget={"modelCalls": 20},
    )
    reviewer = as_tool(
        {**spec, "name": "reviewer", "instructions": "Look for cases that the code gets wrong."},
        description="Have some code reviewed. Put the code in the task.",
        output=Review,
        budget={"modelCalls": 10},
    )
    async with Agent.load(spec, tools=[coder, reviewer]) as lead:
        turn = lead.prompt("Get me a reviewed Python function, is_leap(year).")
        async for event in turn:
            if event.type == "subagent" and event.event.type == "turn_end":
                print(f"{event.agent}: {event.event.status}")
        result = await turn
    print(result.last_reply)
    print(f"{result.usage.model_calls} model calls, the specialists' included")


asyncio.run(main(sys.argv[1]))
