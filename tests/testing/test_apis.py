import pytest

from hutch.testing import Failure, Message, Reply, ToolCall

WRITE = ToolCall("write", {"path": "a.txt", "content": 'é "quoted"\n'})
READ = ToolCall("read")


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def stream(request):
    return request.param


def test_thinking_text_and_tool_calls_arrive(model, sdk, stream):
    model.play(Reply(thinking="Let me see", text=" Héllo,\n\nworld ", tools=[WRITE, READ]))
    heard = sdk.ask(stream=stream)
    assert (heard.thinking, heard.text, heard.calls) == ("Let me see", " Héllo,\n\nworld ", [WRITE, READ])


def test_a_string_streams_word_by_word(model, sdk):
    model.play("one two three")
    sdk.ask()
    assert sdk.deltas == ["one ", "two ", "three"]


def test_a_sequence_streams_as_exact_deltas(model, sdk):
    model.play(Reply(["a b", "c", "\u2028d"], interval=0.001))
    sdk.ask()
    assert sdk.deltas == ["a b", "c", "\u2028d"]


def test_an_empty_reply_is_a_valid_response(model, sdk, stream):
    model.play(Reply())
    assert sdk.ask(stream=stream).text == ""


def test_usage_is_counted_in_each_apis_own_way(model, sdk, stream):
    model.play(Reply("hi", input_tokens=100, cached_tokens=40, output_tokens=7))
    assert sdk.ask(stream=stream).usage == (100, 40, 7)


def test_usage_is_estimated_from_size(model, sdk):
    model.play("y" * 400)
    uncached, cached, output = sdk.ask("x" * 4000).usage
    assert 1000 < uncached < 1100
    assert (cached, output) == (0, 100)


@pytest.mark.parametrize("status", [400, 401, 429, 500, 529])
def test_a_failure_is_the_sdks_own_error(model, sdk, stream, status):
    model.play(Failure(status, "No luck"))
    with pytest.raises(sdk.error) as caught:
        sdk.ask(stream=stream)
    assert sdk.failure(caught.value) == (status, "No luck")


def test_a_cut_reply_fails_after_its_text(model, sdk):
    model.play(Reply("one two", tools=[READ], cut=True))
    with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
        sdk.ask()
    assert sdk.deltas == ["one ", "two"]


def test_a_cut_reply_fails_when_not_streamed(model, sdk):
    model.play(Reply("one two", cut=True))
    with pytest.raises(Exception, match=r"complete message body|Connection error"):
        sdk.ask(stream=False)


def test_a_request_is_recorded_in_one_form(model, sdk):
    model.play("ok")
    sdk.ask("look", tools=["read", "write"], image=True)
    [request] = model.requests
    assert (request.api, request.model, request.key) == (sdk.api, "m", "dummy-key")
    assert (request.system, request.tools) == ("Be brief.", ["read", "write"])
    assert request.messages == [Message("user", "look", images=1)]
    assert request.headers["content-type"] == "application/json"


def test_a_tool_round_trip_is_recorded_in_one_form(model, sdk, stream):
    model.play(Reply(thinking="hm", text="Working", tools=[WRITE, READ]), "Done")
    write, read = sdk.ask("go", stream=stream).calls
    assert sdk.answer([(write, "written"), (read, "contents")], stream=stream).text == "Done"
    request = model.requests[-1]
    assert request.messages == [
        Message("user", "go"),
        Message("assistant", "Working", (WRITE, READ)),
        Message("tool", "written", tool_call_id=write.id),
        Message("tool", "contents", tool_call_id=read.id),
    ]
    assert [call.id for call in request.messages[1].tool_calls] == [write.id, read.id]
    assert request.tool_results == ["written", "contents"]
    assert request.text == "go\nWorking\nwritten\ncontents"


def test_a_call_with_no_result_is_refused_and_uses_no_step(model, sdk):
    model.play(READ, "Done")
    [call] = sdk.ask().calls
    with pytest.raises(sdk.error) as caught:
        sdk.ask("never mind")
    assert sdk.failure(caught.value) == (400, f"tool call {call.id} (read) has no result")
    sdk.history.pop()
    assert sdk.answer([(call, "contents")]).text == "Done"


def test_a_result_with_no_call_is_refused(model, sdk):
    with pytest.raises(sdk.error) as caught:
        sdk.answer([(ToolCall("read", id="stray"), "contents")])
    assert sdk.failure(caught.value) == (400, "tool result stray has no tool call")


@pytest.mark.parametrize("sdk", ["anthropic"], indirect=True)
def test_anthropic_token_counts_use_no_step(model, sdk):
    model.play("first")
    assert sdk.client.messages.count_tokens(model="m", messages=[sdk.user("hi", False)]).input_tokens > 0
    assert sdk.ask().text == "first"


@pytest.mark.parametrize("sdk", ["gemini"], indirect=True)
def test_gemini_token_counts_use_no_step(model, sdk):
    model.play("first")
    assert sdk.client.models.count_tokens(model="m", contents="hi").total_tokens > 0
    assert sdk.ask().text == "first"


@pytest.mark.parametrize("sdk", ["gemini"], indirect=True)
def test_gemini_calls_without_ids_are_paired_by_name(model, sdk):
    model.play("ok")
    call = {"function_call": {"name": "read"}}
    results = [{"function_response": {"name": "read", "response": {"output": text}}} for text in "ab"]
    sdk.history += [{"role": "model", "parts": [call, call]}, {"role": "user", "parts": results}]
    sdk.ask()
    assert model.requests[0].tool_results == ["a", "b"]


@pytest.mark.parametrize("sdk", ["openai-chat"], indirect=True)
def test_chat_streams_usage_only_on_request(model, sdk):
    model.play("ok")
    chunks = sdk.client.chat.completions.create(model="m", messages=[sdk.user("hi", False)], stream=True)
    assert not any(chunk.usage for chunk in chunks)


@pytest.mark.parametrize("sdk", ["openai-responses"], indirect=True)
def test_a_call_to_a_namespaced_tool_names_its_namespace(model, sdk):
    model.play(READ)
    files = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}
    [call] = sdk.client.responses.create(model="m", input="hi", tools=[files]).output
    assert (call.namespace, call.name, model.requests[0].tools) == ("files", "read", ["read"])
