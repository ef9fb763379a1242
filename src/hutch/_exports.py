"""The names that `hutch` offers."""

from hutch.agent.checkpoints import Checkpoint
from hutch.agent.delegation import as_tool
from hutch.agent.front import Agent
from hutch.errors import (
    AuthenticationError,
    BuildError,
    CliError,
    EngineError,
    ExecTimeoutError,
    HutchError,
    ModelError,
    NotFoundError,
    OutputError,
    OwnershipError,
    SandboxError,
    SpecError,
    StorageError,
    TurnError,
    UnsupportedError,
    UsageError,
)
from hutch.events import Event, Usage
from hutch.goal import GoalResult, Pursuit
from hutch.hooks import Block, Context, Hooks
from hutch.images.build import Progress
from hutch.images.plan import setup_hash
from hutch.inventory import SandboxInfo
from hutch.sandbox import ExecResult, Sandbox
from hutch.spec import AgentSpec, load_spec, validate_spec
from hutch.tools import Tool, ToolError, tool
from hutch.turn import Turn, TurnResult, text_only

__all__ = [
    "Agent",
    "AgentSpec",
    "AuthenticationError",
    "Block",
    "BuildError",
    "Checkpoint",
    "CliError",
    "Context",
    "EngineError",
    "Event",
    "ExecResult",
    "ExecTimeoutError",
    "GoalResult",
    "Hooks",
    "HutchError",
    "ModelError",
    "NotFoundError",
    "OutputError",
    "OwnershipError",
    "Progress",
    "Pursuit",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
    "SpecError",
    "StorageError",
    "Tool",
    "ToolError",
    "Turn",
    "TurnError",
    "TurnResult",
    "UnsupportedError",
    "Usage",
    "UsageError",
    "as_tool",
    "load_spec",
    "setup_hash",
    "text_only",
    "tool",
    "validate_spec",
]
