import httpx
import pytest

from hutch.testing import Reply, ScriptedModel, Shell, ToolCall


def ask(model, text="hi", tools=()):
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": text}],
        "tools": [{"name": n} for n in tools],
    }
    return httpx.post(f"{model.url}/v1/messages", json=body)


def block(response):
    [block] = response.json()["content"]
    return block


def refusal(response):
    assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
    return response.json()["error"]["message"]


def test_steps_play_in_order_then_run_out():
    with ScriptedModel(["one", lambda request: request.text.upper()]) as model:
        model.play(Reply("three"))
        assert [block(ask(model))["text"] for _ in range(3)] == ["one", "HI", "three"]
        assert refusal(ask(model)) == "the script has run out (steps played: 3)"


def test_a_function_answers_whatever_played_steps_do_not():
    with ScriptedModel(lambda request: request.text) as model:
        model.play("played")
        assert [block(ask(model, text))["text"] for text in "abc"] == ["played", "b", "c"]


def test_a_bare_string_is_one_step():
    with ScriptedModel("Hello") as model:
        assert block(ask(model))["text"] == "Hello"


def test_a_function_that_raises_is_reported(model, caplog):
    model.play(lambda request: 1 / 0)
    assert "ZeroDivisionError" in refusal(ask(model))
    assert "Traceback" in caplog.text


def test_what_is_not_a_step_is_refused(model):
    with pytest.raises(TypeError, match="not 42"):
        model.play(42)
    model.play(lambda request: None)
    assert "not None" in refusal(ask(model))


def test_a_call_gets_a_new_id_each_time_unless_it_has_one(model):
    call = ToolCall("read")
    model.play(call, call, ToolCall("read", id="mine"))
    first, second, third = (block(ask(model))["id"] for _ in range(3))
    assert first != second
    assert third == "mine"


@pytest.mark.parametrize(
    ("tool", "args"),
    [
        ("bash", {"command": "ls"}),
        ("Bash", {"command": "ls", "description": "Run a command"}),
        ("exec_command", {"cmd": "ls", "yield_time_ms": 30_000}),
        ("run_shell_command", {"command": "ls", "description": "Run a command"}),
    ],
)
def test_shell_uses_the_tool_on_offer(model, tool, args):
    model.play(Shell("ls"))
    call = block(ask(model, tools=["read", tool]))
    assert (call["name"], call["input"]) == (tool, args)


def test_shell_says_when_no_shell_is_on_offer(model):
    model.play(Shell("ls"))
    assert "the request offers read" in refusal(ask(model, tools=["read"]))
