"""The user's own settings: the environment first, then the config file."""

from __future__ import annotations

import os
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hutch.errors import UsageError

FROM_ENVIRONMENT = {name: f"HUTCH_{name.upper()}" for name in ("base_image", "ledger", "driver", "registry")}


@dataclass(frozen=True)
class Settings:
    base_image: str = "node:24"
    cpu: str = ""  # two, or all that a smaller engine has
    memory: str = "4Gi"
    ledger: str = field(default="", repr=False)  # a PostgreSQL URL; otherwise SQLite, in the state folder
    driver: str = "docker"
    registry: str = ""
    volume_size: str = "10Gi"  # of a sandbox or a checkpoint, on a cluster
    storage_class: str = ""
    allow: list[str] = field(default_factory=list)


def state_dir() -> Path:
    return _folder("state")


def cache_dir() -> Path:
    return _folder("cache")


def config_file() -> Path:
    return _folder("config") / "config.toml"


def load_settings() -> Settings:
    values = _read(config_file())
    values |= {name: os.environ[var] for name, var in FROM_ENVIRONMENT.items() if os.environ.get(var)}
    return Settings(**values)


def _folder(kind: str) -> Path:
    if home := os.environ.get("HUTCH_HOME"):
        return Path(home).expanduser().absolute()
    import platformdirs

    return Path(getattr(platformdirs, f"user_{kind}_dir")("hutch"))


def _read(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None
    defaults = Settings()
    for name, value in values.items():
        if not hasattr(defaults, name):
            known = ", ".join(setting.name for setting in fields(Settings))
            raise UsageError(f"{path} has an unknown setting, {name!r}. The settings are: {known}")
        if isinstance(getattr(defaults, name), list):
            if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
                raise UsageError(f"{path}: {name} must be a list of strings")
        elif isinstance(value, str | int | float):
            values[name] = str(value)
        else:
            raise UsageError(f"{path}: {name} must be a string")
    return values
