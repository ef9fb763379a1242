"""Tools that the model calls and the host runs."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from hutch.errors import UsageError
from hutch.hooks import Context, ToolCall, invoke

# Rules and hooks know the CLIs' own tools by these names.
RESERVED = {"bash", "read", "write", "edit", "grep", "find", "ls"}


class ToolError(Exception):
    """Raise it in a tool to give the model just this message, with no exception's name before it."""


@dataclass(frozen=True)
class Tool:
    """Made by `@tool` or `as_tool`. Calling it calls the function, as in a test."""

    name: str
    description: str
    arguments: type[BaseModel] = field(repr=False)
    function: Callable[..., Any] = field(repr=False)
    context_parameter: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,47}", self.name) or self.name.lower() in RESERVED:
            raise UsageError(
                f"{self.name!r} cannot name a tool: use up to 48 letters, digits, _ and -, "
                f"and none of {', '.join(sorted(RESERVED))}"
            )

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)

    @property
    def schema(self) -> dict[str, Any]:
        return {"properties": {}, **self.arguments.model_json_schema()}

    def check(self, args: dict[str, Any]) -> BaseModel:
        try:
            return self.arguments.model_validate(args)
        except ValidationError as error:
            raise ToolError(f"The arguments are not valid: {describe_errors(error)}") from None

    async def run(self, call: ToolCall) -> Any:
        checked = self.check(call.args)
        values = {
            info.alias or name: getattr(checked, name) for name, info in self.arguments.model_fields.items()
        }
        if self.context_parameter:
            values[self.context_parameter] = call
        return await invoke(self.function, **values)


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...


@overload
def tool(
    *, name: str | None = None, description: str | None = None
) -> Callable[[Callable[..., Any]], Tool]: ...


def tool(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, description: str | None = None
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function, sync or async. Its docstring tells the model what it is for.

    What it returns goes to the model as text or JSON, and so does the message of what it raises.
    """

    def make(function: Callable[..., Any]) -> Tool:
        title = name or function.__name__
        hints = typing.get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        context = None
        for number, parameter in enumerate(inspect.signature(function).parameters.values()):
            kind = hints.get(parameter.name, Any)
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(f"tool {title} cannot take {parameter}: a model passes arguments by name")
            if inspect.isclass(kind) and issubclass(kind, Context):
                context = parameter.name
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, so that a parameter may be named `schema` or `json`, as a model's field may not.
            fields[f"field_{number}"] = (typing.Annotated[kind, Field(alias=parameter.name)], default)
        arguments = create_model(title, __config__=ConfigDict(extra="forbid"), **fields)
        return Tool(title, description or inspect.getdoc(function) or title, arguments, function, context)

    return make(function) if function else make


def describe_errors(error: ValidationError) -> str:
    found = [
        f"{'.'.join(map(str, details['loc'])) or 'the value'}: {details['msg']}" for details in error.errors()
    ]
    return "; ".join(found[:20])
