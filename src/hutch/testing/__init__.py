"""Test agents without a provider: a real HTTP model server that plays a script."""

from .model import ScriptedModel
from .replay import ReplayedModel
from .request import Message, Request
from .script import Step
from .steps import Failure, Reply, Shell, ToolCall

__all__ = [
    "Failure",
    "Message",
    "ReplayedModel",
    "Reply",
    "Request",
    "ScriptedModel",
    "Shell",
    "Step",
    "ToolCall",
]
