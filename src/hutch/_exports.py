"""The names that `hutch` offers."""

from hutch.agent.checkpoints import Checkpoint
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
    OwnershipError,
    SandboxError,
    SpecError,
    StorageError,
    TurnError,
    UnsupportedError,
    UsageError,
)
from hutch.events import Event, Usage
from hutch.images.build import Progress
from hutch.images.plan import setup_hash
from hutch.inventory import SandboxInfo
from hutch.sandbox import ExecResult, Sandbox
from hutch.spec import AgentSpec, load_spec, validate_spec
from hutch.turn import Turn, TurnResult, text_only

__all__ = [
    "Agent",
    "AgentSpec",
    "AuthenticationError",
    "BuildError",
    "Checkpoint",
    "CliError",
    "EngineError",
    "Event",
    "ExecResult",
    "ExecTimeoutError",
    "HutchError",
    "ModelError",
    "NotFoundError",
    "OwnershipError",
    "Progress",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
    "SpecError",
    "StorageError",
    "Turn",
    "TurnError",
    "TurnResult",
    "UnsupportedError",
    "Usage",
    "UsageError",
    "load_spec",
    "setup_hash",
    "text_only",
    "validate_spec",
]
