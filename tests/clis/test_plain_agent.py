from pathlib import Path

import pytest

from hutch.errors import ModelError
from rig import spec_for

pytestmark = pytest.mark.slow


@pytest.fixture
def spec(model):
    program = (Path(__file__).parent / "plain_agent.py").read_text()
    return spec_for(model, cli="acp", command=["python3", "-c", program])


async def test_an_agent_that_forgets_a_turn_that_was_cut_off_is_given_the_request_again(agent):
    told = (await agent.prompt("Crash")).text

    assert told.startswith("Crash\n\n") and 'Under way: bash {"command": "make"}' in told
    assert [event.name async for event in agent.events() if event.type == "custom"] == ["conversation_lost"]
    assert (await agent.prompt("Hello")).text == "Hello"


async def test_a_turn_that_the_agent_cancels_by_itself_is_no_success(agent):
    with pytest.raises(ModelError, match="cancelled the turn itself"):
        await agent.prompt("Give up")
