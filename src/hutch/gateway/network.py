"""The host's side of the network policy."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from hutch.events import NetworkDenied
from hutch.spec.model import AgentSpec
from hutch_bridge.link import Handler


def bridge_config(spec: AgentSpec) -> dict[str, Any]:
    """What the bridge's `Tunnels.configure` is given."""
    return {}


def handlers(
    spec: Callable[[], AgentSpec], on_denied: Callable[[NetworkDenied], Awaitable[object]]
) -> dict[str, Handler]:
    """The link operations that the bridge's tunnels open."""
    return {}
