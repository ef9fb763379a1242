"""What each API provides: a translation from its requests, and one to its responses."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from ..answer import Answer
from ..request import ApiName, Json, Request
from ..server import Event


class Api(ABC):
    name: ApiName
    base_path: str
    suffixes: tuple[str, ...]

    @abstractmethod
    def read(self, path: str, headers: Mapping[str, str], body: Json) -> Request:
        """Put a request in the neutral form."""

    @abstractmethod
    def document(self, request: Request, answer: Answer) -> Json:
        """The answer, all at once."""

    @abstractmethod
    def stream(self, request: Request, answer: Answer) -> Iterator[Event]:
        """The answer as events, which end with the text deltas if it is cut."""

    @abstractmethod
    def error(self, status: int, message: str) -> Json:
        """The body of an error response."""

    def wants_stream(self, request: Request) -> bool:
        return bool(request.body.get("stream"))

    def token_count(self, request: Request, tokens: int) -> Json | None:
        """The response, if the request asks only for a count of its tokens."""
        return None


def endpoint(path: str) -> str:
    return path.partition("?")[0]


def event(data: Json, *, name: str = "", delta: bool = False, newline: str = "\n") -> Event:
    heading = f"event: {name}{newline}" if name else ""
    return Event(f"{heading}data: {json.dumps(data)}{newline}{newline}".encode(), delta)


def parts_of(content: str | list[Json] | None) -> list[Json]:
    """Content as a list of parts, since a bare string may stand for one of text."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(parts: Iterable[Json]) -> str:
    return "\n".join(part["text"] for part in parts if part.get("text"))


def of_type(parts: Iterable[Json], kind: str) -> list[Json]:
    return [part for part in parts if part.get("type") == kind]
