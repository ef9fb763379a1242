"""Run coding-agent CLIs in containers, from a JSON spec. Names are imported when they are first used."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch._exports import *  # noqa: F403


def __getattr__(name: str) -> object:
    import importlib
    import importlib.util

    # `from hutch import office` asks for the attribute before it imports the module.
    if not name.startswith("__") and importlib.util.find_spec(f"hutch.{name}"):
        return importlib.import_module(f"hutch.{name}")
    exports = importlib.import_module("hutch._exports") if name == "__all__" or name[:1] != "_" else None
    if not exports or name not in ("__all__", *exports.__all__):
        raise AttributeError(f"module 'hutch' has no attribute {name!r}")
    return getattr(exports, name)


def __dir__() -> list[str]:
    from hutch._exports import __all__

    return __all__
