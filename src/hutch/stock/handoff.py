"""Going on in a fresh conversation, from a summary of the old one."""

from __future__ import annotations

from hutch import Agent, TurnError, TurnResult

REQUEST = (
    "This conversation is about to be replaced by an empty one. Using no tools, write down the task, "
    "what is done, what is left, the files that matter, and what was tried and failed."
)


async def handoff(agent: Agent, message: str = "Carry on with the task.") -> TurnResult:
    """Take a summary, start a new session, and run `message` there after it. The files stay as they are."""
    summary = await agent.prompt(REQUEST)
    if summary.status != "done" or not summary.last_reply:
        raise TurnError("the agent wrote no summary, so its conversation was left as it is")
    await agent.new_session()
    return await agent.prompt(f"A summary of the work so far:\n\n{summary.last_reply}\n\n{message}")
