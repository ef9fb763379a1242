"""What a sandbox has spent on its model."""

from __future__ import annotations

from hutch.agent.session import Session
from hutch.events import Usage, UsageEvent
from hutch.ledger import Change


class Spending:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.total = Usage.model_validate(session.row.usage)

    @property
    def has_been_answered(self) -> bool:
        return self.total.tokens > 0

    async def admit(self, provider: str, model: str) -> None:
        # Counted first: if the host dies now, the provider may still bill the call.
        self.total += Usage(model_calls=1)
        await self._session.log.append(change=Change(usage=self.total.model_dump()))

    async def settle(self, usage: UsageEvent | None) -> None:
        if usage:
            self.total += usage.model_copy(update={"model_calls": 0})
            await self._session.log.append(usage, change=Change(usage=self.total.model_dump()))
