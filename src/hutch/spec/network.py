"""The spec's `network` key."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from hutch.spec.values import Section, Text


class NetworkRules(Section):
    allow: list[Text] = Field(default=[], max_length=1000)
    forward: dict[int, Text] = Field(default={}, max_length=100)


Network = Literal["public", "none", "unrestricted"] | NetworkRules
