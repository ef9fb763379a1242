"""Something dies at a random point of a ten-tool turn, and nothing is lost or done twice.

HUTCH_FAULT_ROUNDS sets the number of rounds, and HUTCH_FAULT_SEED the first one's seed.
"""

import asyncio
import contextlib
import os
import random
import threading

import pytest

from hutch import Agent
from hutch.errors import SandboxError
from hutch.testing import Reply, ScriptedModel, Shell
from recovery.checks import KILL_BRIDGE, KILL_CLI, whole_log
from recovery.host import host
from rig import container_of, docker

FAULTS = ["kill-host", "freeze-host", "kill-cli", "kill-bridge", "kill-container"]
FIRST_SEED = int(os.environ.get("HUTCH_FAULT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("HUTCH_FAULT_ROUNDS", len(FAULTS))))
TOOLS = 10
EVENTS = 5 * TOOLS  # fewer than the turn has before its last reply


class TenTools:
    """Asks for each step that the conversation lacks, so a call that was forgotten would run twice."""

    def __init__(self):
        self.struck = threading.Event()

    def __call__(self, request):
        step = len(request.tool_results)
        if step == TOOLS:
            self.struck.wait(120)  # however slow the fault is to arrive, the turn is still going
            return "All ten are done."
        command = f"echo {step} >>/tmp/{request.messages[0].text}; sleep 0.01; echo finished {step}"
        return Reply(f"Step {step}.", tools=[Shell(command)], interval=0.002)


@pytest.fixture(scope="module")
async def arena(isolated):
    """One sandbox for every round, which keeps a round cheap and lets any damage add up."""
    script, home = TenTools(), os.environ["HUTCH_HOME"]
    with ScriptedModel(script) as model:
        agent = await Agent.load({"name": "faults", "cli": "pi", **model.spec()})
        await agent.detach()
        yield agent.sandbox_id, home, model, script
        docker("rm", "--force", container_of(agent.sandbox_id))


async def strike_host(agent, fault, message, chance, stack):
    await agent.detach()
    victim = await stack.enter_async_context(host(agent.sandbox_id, message))
    wanted = chance.randint(1, EVENTS)
    async for _ in victim.events():
        if len(victim.shown) == wanted:
            break
    await asyncio.sleep(chance.uniform(0, 0.03))
    if fault == "kill-host":
        await victim.kill()
    else:
        victim.freeze()
    heir = await stack.enter_async_context(Agent.resume(agent.sandbox_id, takeover=fault == "freeze-host"))
    if fault == "freeze-host":
        victim.thaw()
        await victim.ends()
        assert victim.error.startswith("OwnershipError")
    return heir, victim.shown


async def strike_sandbox(agent, fault, message, chance):
    container = container_of(agent.sandbox_id)
    shown, wanted = [], chance.randint(1, EVENTS)
    async for event in agent.prompt(message):
        shown.append(event.model_dump(mode="json"))
        if len(shown) == wanted:
            break
    await asyncio.sleep(chance.uniform(0, 0.03))
    if fault == "kill-container":
        await asyncio.to_thread(docker, "kill", container)
    elif fault == "kill-cli":
        await agent.sandbox.exec(KILL_CLI)
    else:
        with contextlib.suppress(SandboxError):
            await agent.sandbox.exec(KILL_BRIDGE)
    return shown


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed}-{FAULTS[seed % len(FAULTS)]}")
async def test_a_turn_survives_a_fault_at_any_point(arena, seed, monkeypatch):
    sandbox_id, home, model, script = arena
    monkeypatch.setenv("HUTCH_HOME", home)
    fault, chance, message = FAULTS[seed % len(FAULTS)], random.Random(seed), f"round-{seed}"
    script.struck.clear()

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(script.struck.set)
        agent = await stack.enter_async_context(Agent.resume(sandbox_id, continue_turn=False))
        await agent.new_session()
        before = [event.seq async for event in agent.last_turn][-1] if agent.last_turn else 0
        if fault.endswith("host"):
            agent, shown = await strike_host(agent, fault, message, chance, stack)
        else:
            shown = await strike_sandbox(agent, fault, message, chance)
        script.struck.set()
        result = await agent.last_turn
        log = await whole_log(agent, before)
        ran = (await agent.sandbox.read_file(f"/tmp/{message}")).split()

    assert (result.status, result.last_reply) == ("done", "All ten are done.")
    assert [event.model_dump(mode="json") for event in log[: len(shown)]] == shown
    assert len(ran) == len(set(ran))
    last = model.requests[-1]
    assert [m.text for m in last.messages if m.role == "user"] == [message]
    cut_off = [step for step, told in enumerate(last.tool_results) if f"finished {step}" not in told]
    assert all("interrupted" in last.tool_results[step] for step in cut_off)
    assert {*map(int, ran), *cut_off} == set(range(TOOLS))
    interruptions = sum(event.type == "interrupted" for event in log)
    assert len(cut_off) <= interruptions <= (0 if fault.endswith("host") else 1)
