"""Connections between the sandbox's loopback and the host."""

from __future__ import annotations

from typing import Any

from hutch_bridge.hosts import Hosts
from hutch_bridge.link import Channel, Fault


class Tunnels:
    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts

    async def configure(self, network: dict[str, Any]) -> dict[str, str]:
        """Open the listeners that the policy needs, and return the variables that lead programs to them."""
        return {}

    async def dial(self, channel: Channel, request: dict[str, Any]) -> None:
        raise Fault("unsupported", "dial")
