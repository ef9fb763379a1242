"""The workspace, as an agent's owner sees it."""

from __future__ import annotations

import os

from hutch.agent.session import Session
from hutch.images.build import OnProgress


class Applied:
    """What `apply` changed."""


class Work:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def copy_in(self, on_progress: OnProgress | None) -> None:
        """For a new sandbox: copy the spec's workspace in, and run its `postCreate` steps."""

    async def diff(self) -> str:
        raise NotImplementedError

    async def apply(self, path: str | os.PathLike[str] | None, check: bool) -> Applied:
        raise NotImplementedError

    async def keep(self) -> None:
        """Store the unapplied work in the ledger, before the container goes."""


async def has_unapplied_work(sandbox_id: str) -> bool:
    return False
