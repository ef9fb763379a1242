"""What goes into the ledger and comes out of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]


@dataclass
class SandboxRow:
    id: str
    key: str | None
    name: str
    status: Literal["creating", "open", "closed"]
    owner: str | None  # a live owner's name
    epoch: int
    last_seq: int
    stored: tuple[int, int]  # the last position of the bridge's journal that is in the log
    created: float
    updated: float
    usage: Json
    facts: Json


@dataclass
class TurnRow:
    number: int
    state: Literal["queued", "running", "ended"]
    after: int  # none of its events has a `seq` this low
    idempotency_key: str | None
    plan: Json


class EventRow(NamedTuple):
    seq: int
    turn: int | None
    type: str
    body: str


class Claim(NamedTuple):
    """The right to write. It lapses when another process claims the sandbox, which raises the epoch."""

    sandbox: str
    epoch: int


@dataclass
class Change:
    """What one transaction writes. Whatever is None or empty stays as it is."""

    events: Sequence[EventRow] = ()
    turns: Sequence[TurnRow] = ()
    stored: tuple[int, int] | None = None
    status: str | None = None
    usage: Json | None = None
    facts: Json | None = None
    records: Mapping[tuple[str, str], Json | None] = field(default_factory=dict)  # None deletes
    blobs: Mapping[str, bytes | None] = field(default_factory=dict)
    updated: float | None = None  # when the sandbox was last used; now, by default
