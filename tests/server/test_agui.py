"""Requests are built, and answers parsed, by the protocol's own package."""

import pytest
from ag_ui import core as ui
from pydantic import TypeAdapter

from hutch.testing import Failure, Reply, Shell

EVENT = TypeAdapter(ui.Event)


@pytest.fixture(scope="module")
async def http(mounted, spec):
    async with mounted([{**spec, "approval": {"ask": ["bash(touch*)"]}}]) as site, site.http() as client:
        yield client


async def run(http, run_id, content="hi", **more):
    messages = [ui.UserMessage(id="m", content=content)]
    request = ui.RunAgentInput(thread_id="thread", run_id=run_id, messages=messages, **more)
    answer = await http.post("v1/ag-ui/coder", content=request.model_dump_json(by_alias=True))
    answer.raise_for_status()
    return [EVENT.validate_json(line[6:]) for line in answer.text.split("\n") if line.startswith("data: ")]


def outline(events):
    """The types, without custom events, and with each run of one type given once."""
    types = [event.type.value for event in events if event.type.value != "CUSTOM"]
    return [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]


async def test_a_run_is_a_turn(http, model):
    model.play(Reply("Let me see.", thinking="Hm.", tools=[Shell("echo 42")]), "It is 42.")
    events = await run(http, "one")
    message = ["TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"]
    reasoning = [kind.replace("TEXT", "REASONING") for kind in message]
    assert outline(events) == [
        *("RUN_STARTED", "REASONING_START", *reasoning, "REASONING_END", *message),
        *("TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "TOOL_CALL_RESULT", *message, "RUN_FINISHED"),
    ]
    assert (
        "".join(e.delta for e in events if isinstance(e, ui.TextMessageContentEvent))
        == "Let me see.It is 42."
    )
    assert await run(http, "one") == events


@pytest.mark.parametrize("approved", [True, "yes"])
async def test_an_approval_is_an_interrupt_that_only_true_allows(http, model, approved):
    model.play(Shell("touch a && echo made$((1 + 1))"), "Done.")
    [interrupt] = (await run(http, f"asks-{approved}"))[-1].outcome.interrupts
    with pytest.raises(Exception, match="409"):
        await run(http, "ignores", "never mind")
    assert (await run(http, f"asks-{approved}"))[-1].outcome.interrupts == [interrupt]
    answer = ui.ResumeEntry(interrupt_id=interrupt.id, status="resolved", payload={"approved": approved})
    events = await run(http, f"answers-{approved}", resume=[answer])
    [result] = [event for event in events if isinstance(event, ui.ToolCallResultEvent)]
    assert result.tool_call_id == interrupt.tool_call_id
    assert ("made2" in result.content) == (approved is True)
    assert isinstance(events[-1], ui.RunFinishedEvent) and not events[-1].outcome


async def test_a_failed_turn_is_a_run_error(http, model):
    model.play(Failure(401, "bad key"))
    error = (await run(http, "fails"))[-1]
    assert isinstance(error, ui.RunErrorEvent) and error.code == "auth"


async def test_the_server_fetches_no_url_for_a_client(http):
    image = ui.ImagePart(source=ui.UrlSource(value=str(http.base_url)))
    with pytest.raises(Exception, match="400"):
        await run(http, "image", [image])
