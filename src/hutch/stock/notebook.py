"""A to-do list and notes that stay before the model, however much of the conversation is compacted."""

from __future__ import annotations

import contextlib
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from hutch import Context, Hooks, tool

# Files in the sandbox, so they follow its checkpoints, branches and rewinds.
PAGES = {"Your to-do list": "~/.hutch/todo.md", "Your notes": "~/.hutch/notes.md"}
TODO, NOTES = PAGES.values()
MAX_PAGE = 16_000
BOXES = {"todo": "[ ]", "doing": "[~]", "done": "[x]"}


class Item(BaseModel):
    text: str = Field(max_length=300)
    status: Literal["todo", "doing", "done"] = "todo"


@tool
async def set_todo(items: Annotated[list[Item], Field(max_length=50)], context: Context) -> None:
    """Replace your to-do list, which is shown to you before every step."""
    await context.agent.sandbox.write_file(TODO, "\n".join(f"- {BOXES[i.status]} {i.text}" for i in items))
    context.emit("todo", items)


@tool
async def set_notes(notes: Annotated[str, Field(max_length=MAX_PAGE)], context: Context) -> None:
    """Replace your notes, which are shown to you before every step. Put in what you must not forget."""
    await context.agent.sandbox.write_file(NOTES, notes)


async def _show(context: Context) -> str:
    shown = []
    for title, path in PAGES.items():
        with contextlib.suppress(FileNotFoundError):
            if page := await context.agent.sandbox.read_file(path):
                shown.append(f"{title}:\n{page[:MAX_PAGE]}")
    return "\n\n".join(shown)


def notebook() -> Hooks:
    """The tools `set_todo` and `set_notes`, and the hook that shows what they hold."""
    return Hooks(context=_show, tools=[set_todo, set_notes])
