"""A ledger in one SQLite file, private to its user. An owner is alive for as long as it holds a file lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from hutch.errors import StorageError
from hutch.ledger.ledger import Connection

BUSY_TIMEOUT = 60


class Sqlite:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._owners = path.with_name("owners")
        self._db: sqlite3.Connection | None = None

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[Connection]:
        try:
            db = self._db = self._db or self._connect()
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with db:
                yield db
        except (sqlite3.Error, OSError) as error:
            full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL" or "No space" in str(error)
            advice = "; the disk is full, so free some space and then resume" if full else ""
            raise StorageError(f"the ledger at {self._path} failed: {error}{advice}") from None

    def announce(self, db: Connection, owner: str) -> None:
        self._owners.mkdir(mode=0o700, exist_ok=True)
        for gone in [path for path in self._owners.iterdir() if not self.is_alive(db, path.name)]:
            gone.unlink(missing_ok=True)
        # Never closed: the kernel lets go of the lock when this process ends, however it ends.
        lock = os.open(self._owners / owner, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_RDONLY), lock, False))

    def is_alive(self, db: Connection, owner: str) -> bool:
        try:
            with (self._owners / owner).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite gives its other files the mode of this one.
        with contextlib.suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        db = sqlite3.connect(self._path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False)
        deadline = time.monotonic() + BUSY_TIMEOUT
        while True:
            try:
                db.execute("PRAGMA auto_vacuum = FULL")
                db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # The busy time-out does not cover two processes that make a new ledger at once.
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        db.execute("PRAGMA synchronous = FULL")
        return db
