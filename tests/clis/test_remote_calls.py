import asyncio
import threading

import pytest

from conformance.stage import SECRETS, remote_server
from hutch import Agent
from hutch.testing import ToolCall
from rig import until


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_remote_call_that_lost_its_host_is_reported_and_not_sent_again(spec, model, streamed):
    charges, release = [], threading.Event()

    async def charge() -> str:
        charges.append(1)
        await until(release.is_set)
        return "Charged."

    model.play(ToolCall("mcp__bank__charge"), "Done.")
    with remote_server(charge, json_response=not streamed) as url:
        spec["mcpServers"] = {"bank": {"url": url, "headers": {"Authorization": "Bearer ${TEST_MCP_HEADER}"}}}
        env = {"TEST_MCP_HEADER": SECRETS["TEST_MCP_HEADER"]}
        agent = await Agent.load(spec, env=env)
        agent.prompt("Charge")
        await until(lambda: charges)
        await agent.detach()
        async with Agent.resume(agent.sandbox_id, env=env) as resumed:
            events = await asyncio.wait_for(ends_of(resumed.last_turn), 120)
        release.set()
    assert [event.is_error for event in events] == [True]
    assert charges == [1]


async def ends_of(turn):
    return [event async for event in turn if event.type == "tool_end"]
