"""Works out what a sandbox's changes mean for a folder that may have changed too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hutch.errors import HutchError
from hutch.workspace.summary import FileChange

CONFLICTS_SHOWN = 20


@dataclass(frozen=True)
class Applied:
    """What `apply` changed in a folder or, with `check`, would change. No `changes`: it had them all."""

    folder: Path
    changes: list[FileChange]
    merged: list[str]  # the paths that had changed on both sides


class ConflictError(HutchError):
    """The sandbox's changes clash with the folder's own, so none was applied. `paths` names the files."""

    def __init__(self, folder: Path, reasons: Mapping[str, str]) -> None:
        super().__init__(folder, reasons)
        self.folder = folder
        self.reasons = dict(reasons)
        self.paths = sorted(reasons)

    def __str__(self) -> str:
        lines = [
            f"  {path if path.isprintable() else ascii(path)}: {self.reasons[path]}"
            for path in self.paths[:CONFLICTS_SHOWN]
        ]
        if more := self.paths[CONFLICTS_SHOWN:]:
            lines.append(f"  and {len(more)} more")
        advice = "Undo or set aside the folder's own changes to these, or have the agent match them; then apply again."
        return "\n".join([f"nothing was applied, because of conflicts in {self.folder}:", *lines, advice])
