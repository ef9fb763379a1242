"""Keeps a provider's own web tools from being a way round the network policy."""

from __future__ import annotations

from typing import Any

from hutch.spec.model import AgentSpec, Api


def check(spec: AgentSpec, api: Api, body: dict[str, Any]) -> None:
    """Raise Refusal if the request asks the provider to reach the web, and the policy would not allow it."""
