"""The host code that comes with an agent. It cannot be stored, so each `resume` is given it again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hutch.agent.approvals import Approver
from hutch.errors import UsageError
from hutch.hooks import HOOK_NAMES, Hooks
from hutch.tools import Tool, tool

ToolSource = Tool | Callable[..., Any]
HookSource = Hooks | Iterable[Hooks] | None


@dataclass(frozen=True)
class Kit:
    tools: tuple[Tool, ...] = ()
    hooks: tuple[Hooks, ...] = ()
    approve: Approver | None = None

    @staticmethod
    def of(
        tools: Iterable[ToolSource] = (), hooks: HookSource = None, approve: Approver | None = None
    ) -> Kit:
        gathered = (hooks,) if isinstance(hooks, Hooks) else tuple(hooks or ())
        if not all(isinstance(item, Hooks) for item in gathered):
            raise UsageError("hooks must be a Hooks, or a list of them")
        return Kit(tuple(item if isinstance(item, Tool) else tool(item) for item in tools), gathered, approve)

    @property
    def all_tools(self) -> list[Tool]:
        return [*self.tools, *(item for hooks in self.hooks for item in hooks.tools)]

    @property
    def hook_names(self) -> list[str]:
        return [name for name in HOOK_NAMES if any(self.each(name))]

    def each(self, name: str) -> Iterator[Callable[[Any], Any]]:
        return filter(None, (getattr(hooks, name) for hooks in self.hooks))


NO_KIT = Kit()
