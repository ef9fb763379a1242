"""Reads the token counts out of a reply as it streams past, and prices them."""

from __future__ import annotations

import json
import re
from typing import Any

from hutch.events import Usage, UsageEvent
from hutch.spec.model import Api, Prices

MAX_LINE = 32 * 1024 * 1024
BYTES_PER_TOKEN = 4
LONGEST_REPLY = 128_000

# Inside a JSON string the quotes would be escaped, so a model's own words never match.
_HAS_USAGE = re.compile(rb'"usage(?:Metadata)?"\s*:\s*\{')
_OUTPUT_CAPS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "generationConfig.maxOutputTokens",
)
_CATALOGUE_NAMES = {"xai": "x-ai", "moonshotai-cn": "moonshotai", "minimax-cn": "minimax"}


class Meter:
    def __init__(self, api: Api, request_size: int) -> None:
        self._api = api
        self._request_size = request_size
        self._streamed = True
        self._rest = bytearray()
        self._counts: dict[str, Any] = {}
        self._size = 0
        self._events = 0
        self._final = False

    def start(self, content_type: str) -> None:
        self._streamed = "event-stream" in content_type

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        end = chunk.rfind(b"\n") + 1 if self._streamed else 0
        if end:
            lines = bytes(self._rest) + chunk[:end]
            self._rest.clear()
            self._events += lines.count(b"data:")
            if _HAS_USAGE.search(lines):
                for line in filter(_HAS_USAGE.search, lines.split(b"\n")):
                    self._take(line.removeprefix(b"data:"))
        if len(self._rest) < MAX_LINE:
            self._rest += chunk[end:]

    def finish(self, provider: str, model: str, prices: Prices | None) -> UsageEvent:
        """What the reply does not say, as when it was cut short, is estimated from sizes."""
        self._take(bytes(self._rest).removeprefix(b"data:"))
        usage = _READERS[self._api](self._counts)
        if not self._counts:
            usage.input_tokens = self._request_size // BYTES_PER_TOKEN
        if not self._final:
            seen = self._events if self._streamed else self._size // BYTES_PER_TOKEN
            usage.output_tokens = max(usage.output_tokens, seen)
        usage.model_calls, usage.cost_usd = 1, cost_of(usage, provider, model, prices)
        return UsageEvent(**dict(usage), provider=provider, model=model, estimated=not self._final)

    def _take(self, encoded: bytes) -> None:
        try:
            message = json.loads(encoded)
            message = message[-1] if isinstance(message, list) else message
            holders = (message, *(message.get(name) for name in ("message", "response", "x_groq")))
        except (ValueError, RecursionError, AttributeError, IndexError):
            return
        for holder in holders:
            counts = isinstance(holder, dict) and (holder.get("usage") or holder.get("usageMetadata"))
            if isinstance(counts, dict):
                self._counts |= {name: value for name, value in counts.items() if value}
                self._final = message.get("type") != "message_start"


def worst_case(body: dict[str, Any], size: int, provider: str, model: str, prices: Prices | None) -> Usage:
    """No token is shorter than a byte, and a request usually says how long its reply may be."""
    caps = [_count(body, *path.split(".")) for path in _OUTPUT_CAPS]
    worst = Usage(input_tokens=size, output_tokens=min(max(caps), 10**7) or LONGEST_REPLY)
    worst.cost_usd = cost_of(worst, provider, model, prices)
    return worst


def cost_of(usage: Usage, provider: str, model: str, prices: Prices | None) -> float | None:
    """In US dollars, by the spec's prices or else the catalogue's. None if neither knows the model."""
    if prices:
        read = prices.input if prices.cache_read is None else prices.cache_read
        write = prices.input if prices.cache_write is None else prices.cache_write
        fresh = usage.input_tokens * prices.input + usage.output_tokens * prices.output
        return (fresh + usage.cached_tokens * read + usage.cache_write_tokens * write) / 1e6
    if provider == "custom":
        return None
    import genai_prices

    counted = genai_prices.Usage(
        input_tokens=usage.tokens - usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
    )
    try:
        found = genai_prices.calc_price(counted, model, provider_id=_CATALOGUE_NAMES.get(provider, provider))
    except (LookupError, ValueError):
        return None
    return float(found.total_price)


def _count(counts: Any, *path: str) -> int:
    for name in path:
        counts = counts.get(name) if isinstance(counts, dict) else None
    return max(0, counts) if isinstance(counts, int) else 0


def _including_cached(total: int, cached: int, output: int) -> Usage:
    return Usage(input_tokens=max(0, total - cached), cached_tokens=cached, output_tokens=output)


def _anthropic(counts: dict[str, Any]) -> Usage:
    return Usage(
        input_tokens=_count(counts, "input_tokens"),
        output_tokens=_count(counts, "output_tokens"),
        cached_tokens=_count(counts, "cache_read_input_tokens"),
        cache_write_tokens=_count(counts, "cache_creation_input_tokens"),
    )


def _chat(counts: dict[str, Any]) -> Usage:
    cached = _count(counts, "prompt_tokens_details", "cached_tokens") or _count(
        counts, "prompt_cache_hit_tokens"
    )
    return _including_cached(_count(counts, "prompt_tokens"), cached, _count(counts, "completion_tokens"))


def _responses(counts: dict[str, Any]) -> Usage:
    cached = _count(counts, "input_tokens_details", "cached_tokens")
    return _including_cached(_count(counts, "input_tokens"), cached, _count(counts, "output_tokens"))


def _gemini(counts: dict[str, Any]) -> Usage:
    output = _count(counts, "candidatesTokenCount") + _count(counts, "thoughtsTokenCount")
    return _including_cached(
        _count(counts, "promptTokenCount"), _count(counts, "cachedContentTokenCount"), output
    )


_READERS = {"anthropic": _anthropic, "openai-chat": _chat, "openai-responses": _responses, "gemini": _gemini}
