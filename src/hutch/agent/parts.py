"""Puts an agent's parts together around a session."""

from __future__ import annotations

import logging
import warnings

from hutch.agent.checkpoints import Checkpoints
from hutch.agent.containers import clear_away
from hutch.agent.conversation import Conversation
from hutch.agent.runs import Runner
from hutch.agent.session import Session
from hutch.agent.spending import Spending
from hutch.agent.turns import Turns
from hutch.agent.work import Work
from hutch.errors import HutchError, OwnershipError, SandboxError
from hutch.gateway import network
from hutch.gateway.exchange import Switchboard
from hutch.gateway.models import ModelGateway
from hutch.gateway.upstream import Upstream
from hutch.ledger import Change
from hutch.threads import finish

logger = logging.getLogger("hutch")


class Parts:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.spending = Spending(session)
        self.upstream = Upstream()
        self.gateway = ModelGateway(lambda: (session.spec, session.access), self.spending, self.upstream)
        self.turns = Turns(session, Runner(session, self.gateway))
        self.conversation = Conversation(session, self.turns)
        self.checkpoints = Checkpoints(session, self.turns)
        self.work = Work(session)

        session.handlers["http"] = Switchboard({"model": self.gateway})
        session.handlers |= network.handlers(lambda: session.spec, session.log.append)
        session.on_release.append(self.upstream.close)
        if session.spec.checkpoints == "turn":
            self.turns.before_end.append(self._checkpoint_turn)

    async def detach(self) -> None:
        session = self.session
        await self._let_go(SandboxError(f"sandbox {session.id} was detached; resume it to go on"))

    async def stop(self) -> None:
        session = self.session
        reason = SandboxError(f"sandbox {session.id} was stopped; resume it to go on")
        await self._let_go(reason, stop=True)

    async def close(self) -> None:
        if not self.session.log.ended:
            await finish(self._close())

    async def keep_after_failure(self) -> None:
        """An exception has ended a block. What the agent did may be worth more than a tidy engine."""
        if self.session.log.ended:
            return
        if not self.turns.last:
            await self.close()
            return
        await self.stop()
        name = self.session.id
        advice = f"`Agent.resume({name!r})` or `hutch resume {name}` goes on; `hutch rm {name}` deletes it"
        warnings.warn(f"sandbox {name} was stopped and kept: {advice}", stacklevel=4)

    async def _let_go(self, reason: HutchError, *, stop: bool = False) -> None:
        session = self.session

        async def let_go() -> None:
            try:
                if not session.log.ended:
                    await self.turns.accepted()
            finally:
                last = (lambda: session.driver.stop(session.facts["container"])) if stop else None
                await session.release(reason, last)

        await finish(let_go())

    async def _close(self) -> None:
        session = self.session

        async def delete() -> None:
            await clear_away(session.driver, session.ledger, session.row)
            await session.ledger.write(session.claim, Change(status="closed"))

        try:
            await self.turns.abort()
            await self.work.keep()
        except OwnershipError:
            return  # it is another's now, and not this process's to delete
        except BaseException:
            await self.stop()  # with the work unsaved, the container is its only copy
            raise
        await session.release(SandboxError(f"sandbox {session.id} is closed"), delete)

    async def _checkpoint_turn(self) -> None:
        try:
            await self.checkpoints.save(f"turn {self.session.log.turn}")
        except HutchError as error:
            self.session.require_live()
            logger.warning("the turn ended, but its checkpoint could not be saved: %s", error)
