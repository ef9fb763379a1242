import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hutch.gateway.meter import Meter
from hutch.spec.model import Prices

APIS = ["anthropic", "openai-chat", "openai-responses", "gemini"]
COUNT = st.integers(1, 10**7)
DECOY = '\ndata: {"usage": {"output_tokens": 1, "completion_tokens": 1}}\n'
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["usage", "usageMetadata", "message", "input_tokens", "prompt_tokens"]), inner
        )
    ),
    max_leaves=6,
)


def reply(api, text, fresh, cached, output):
    """A stream's events, in which the last holds the final counts."""
    if api == "anthropic":
        first = {"input_tokens": fresh, "cache_read_input_tokens": cached, "output_tokens": 1}
        start = {"type": "message_start", "message": {"usage": first}}
        return [start, {"text": text}, {"type": "message_delta", "usage": {"output_tokens": output}}]
    if api == "openai-chat":
        usage = {"prompt_tokens": fresh + cached, "completion_tokens": output}
        return [
            {"text": text, "usage": None},
            {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}},
        ]
    if api == "openai-responses":
        usage = {"input_tokens": fresh + cached, "output_tokens": output}
        return [
            {"delta": text},
            {"response": {"usage": usage | {"input_tokens_details": {"cached_tokens": cached}}}},
        ]
    usage = {"promptTokenCount": fresh + cached, "cachedContentTokenCount": cached, "thoughtsTokenCount": 1}
    return [{"text": text}, {"usageMetadata": usage | {"candidatesTokenCount": output - 1}}]


def as_stream(events, ending="\n"):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}{ending * 2}" for event in events).encode()


def metered(api, pieces, content_type="text/event-stream", prices=None):
    meter = Meter(api, 4000)
    meter.start(content_type)
    for piece in pieces:
        meter.feed(piece)
    return meter.finish("custom", "m", prices)


@given(
    st.sampled_from(APIS),
    st.text(max_size=20) | st.just(DECOY),
    st.tuples(COUNT, COUNT, COUNT),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.integers(0, 400), max_size=20),
)
def test_the_counts_are_read_however_the_stream_is_split(api, text, counts, ending, cuts):
    stream = as_stream(reply(api, text, *counts), ending)
    usage = metered(api, [stream[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])])
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.estimated) == (*counts, False)


@given(st.sampled_from(APIS), JSON, st.binary(max_size=20), st.sampled_from(["text/event-stream", ""]))
def test_no_reply_breaks_the_meter(api, value, noise, content_type):
    for body in (as_stream([value]) + noise, json.dumps(value).encode()):
        usage = metered(api, [body], content_type)
        assert usage.model_calls == 1 and min(usage.input_tokens, usage.output_tokens) >= 0


@pytest.mark.parametrize("api", APIS)
def test_a_reply_that_is_cut_short_is_estimated_and_never_free(api):
    usage = metered(api, [as_stream(reply(api, "hi", 50, 5, 9)[:-1])])
    assert usage.estimated and usage.input_tokens >= 50 and usage.output_tokens >= 1


def test_a_reply_that_is_not_streamed_is_read_and_priced():
    body = json.dumps(reply("openai-chat", "", 1000, 2000, 500)[-1], indent=2).encode()
    usage = metered("openai-chat", [body], "application/json", Prices(input=3, output=10, cacheRead=1))
    assert usage.cost_usd == pytest.approx(0.01)
