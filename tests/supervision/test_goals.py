from hutch import Agent
from hutch.testing import Reply, Shell
from rig import first, until


async def test_a_goal_goes_on_until_its_command_passes(pi, pi_model):
    pi_model.play("I think it is fine.", Shell("touch fixed"), "Now it is.")
    result = await pi.pursue("Fix it", until="ls fixed")
    assert (result.status, result.rounds, result.usage.model_calls) == ("met", 2, 3)
    assert "No such file" in pi_model.requests[-2].messages[-1].text


async def test_a_goal_stops_at_its_rounds_and_gives_an_account(pi, pi_model):
    pi_model.play("Tried.", "Stuck on the parser.")
    result = await pi.pursue("Fix it", until="echo 3 failed; exit 1", max_rounds=2)
    assert (result.status, result.rounds) == ("rounds", 2)
    assert "3 failed" in result.account
    assert "Stuck on the parser." in result.account


async def test_abort_kills_the_check(pi, pi_model):
    async def checking():
        return (await pi.sandbox.exec(["pgrep", "-fx", "sleep 777"])).exit_code == 0

    pi_model.play("Done.")
    pursuit = pi.pursue("Fix it", until="sleep 777")
    await until(checking)
    await pi.abort()
    assert (await pursuit).status == "aborted"
    assert not await checking()


async def test_a_goal_survives_a_restart_and_stops_at_five_dollars(spec, model):
    model.play(*[Reply(text="Tried.", input_tokens=1900, output_tokens=100)] * 9)
    agent = await Agent.load({**spec, "prices": {"input": 1000, "output": 1000}})
    pursuit = agent.pursue("Fix it", until="[ -e first ] || { touch first; sleep 999; }; false")
    await first(pursuit, "reply_end")

    async def checking():
        return (await agent.sandbox.exec("test -e first")).exit_code == 0

    await until(checking)
    await agent.stop()
    async with Agent.resume(agent.sandbox_id) as resumed:
        result = await resumed.last_goal
    assert (result.status, result.rounds, len(model.requests)) == ("budget", 3, 3)
    assert "costUsd" in result.account
