"""The workspace, as an agent's owner sees it."""

from __future__ import annotations

import os

from hutch.agent.session import Session
from hutch.images.build import OnProgress
from hutch.workspace import Applied, ConflictError, FileChange, summarize

__all__ = ["Applied", "ConflictError", "FileChange", "Work", "apply", "diff", "diff_bytes", "summarize"]


class Work:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def copy_in(self, on_progress: OnProgress | None) -> None:
        """For a new sandbox: copy the spec's workspace in, and run its `postCreate` steps."""

    async def inherit(self, parent: str, moment: float) -> None:
        """For a new branch: what its parent had applied by the time of the checkpoint counts as applied."""

    async def diff(self) -> str:
        raise NotImplementedError

    async def apply(self, path: str | os.PathLike[str] | None, check: bool) -> Applied:
        raise NotImplementedError

    async def keep(self) -> None:
        """Store the unapplied work in the ledger, before the container goes."""


async def has_unapplied_work(sandbox_id: str) -> bool:
    return False


async def diff(sandbox_name: str) -> str:
    """A running, stopped or closed sandbox's changes, as a git patch."""
    raise NotImplementedError


async def diff_bytes(sandbox_name: str) -> bytes:
    """The patch exactly as git writes it."""
    raise NotImplementedError


async def apply(
    sandbox_name: str, path: str | os.PathLike[str] | None = None, check: bool = False
) -> Applied:
    """Bring a sandbox's changes into its workspace's folder, or into `path`. Raises ConflictError."""
    raise NotImplementedError
