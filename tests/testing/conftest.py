"""Each provider's own SDK, behind one `ask`, so that a test can hold all four APIs to one behaviour."""

import json
import os
from dataclasses import dataclass, field

import anthropic
import openai
import pytest
from google import genai
from google.genai import types

from hutch.testing import ScriptedModel, ToolCall

KEY = "dummy-key"
SYSTEM = "Be brief."
SCHEMA = {"type": "object", "properties": {}}
PNG = "iVBORw0KGgo="


@dataclass
class Heard:
    """A response as an SDK understood it. `usage` is uncached input, cached input and output."""

    text: str = ""
    thinking: str = ""
    calls: list = field(default_factory=list)
    usage: tuple = ()


class Sdk:
    """A conversation through one SDK. `deltas` collects streamed text as it arrives."""

    def __init__(self, model):
        self.client = self.connect(model.base_url(self.api))
        self.history = []
        self.deltas = []

    def ask(self, text="hi", *, stream=True, tools=(), image=False):
        self.history.append(self.user(text, image))
        return self.send(stream, tools)

    def answer(self, results, *, stream=True):
        self.history += [self.result(call, text) for call, text in results]
        return self.send(stream, ())


class AnthropicSdk(Sdk):
    api = "anthropic"
    error = anthropic.APIStatusError

    def connect(self, url):
        return anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)

    def failure(self, error):
        return error.status_code, error.body["error"]["message"]

    def user(self, text, image):
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        return {"role": "user", "content": [{"type": "text", "text": text}, picture] if image else text}

    def result(self, call, text):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": text}]}

    def send(self, stream, tools):
        offered = [{"name": name, "input_schema": SCHEMA} for name in tools]
        options = {
            "model": "m",
            "max_tokens": 99,
            "system": SYSTEM,
            "messages": self.history,
            "tools": offered,
        }
        if stream:
            with self.client.messages.stream(**options) as events:
                self.deltas.extend(events.text_stream)
                message = events.get_final_message()
        else:
            message = self.client.messages.create(**options)
        blocks, usage = message.content, message.usage
        self.history.append({"role": "assistant", "content": blocks})
        return Heard(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [ToolCall(block.name, block.input, block.id) for block in blocks if block.type == "tool_use"],
            (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens),
        )


class OpenAISdk(Sdk):
    error = openai.APIStatusError

    def connect(self, url):
        return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)

    def failure(self, error):
        return error.status_code, error.body["message"]


class ChatSdk(OpenAISdk):
    api = "openai-chat"

    def user(self, text, image):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
        return {"role": "user", "content": [{"type": "text", "text": text}, picture] if image else text}

    def result(self, call, text):
        return {"role": "tool", "tool_call_id": call.id, "content": text}

    def send(self, stream, tools):
        options = {
            "model": "m",
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": {"name": name, "strict": True}} for name in tools],
        }
        if stream:
            with self.client.chat.completions.stream(
                **options, stream_options={"include_usage": True}
            ) as events:
                self.deltas.extend(e.delta for e in events if e.type == "content.delta" and e.delta)
                completion = events.get_final_completion()
        else:
            completion = self.client.chat.completions.create(**options)
        message, usage = completion.choices[0].message, completion.usage
        self.history.append(message.model_dump(exclude_none=True))
        cached = usage.prompt_tokens_details.cached_tokens
        return Heard(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [
                ToolCall(c.function.name, json.loads(c.function.arguments), c.id)
                for c in message.tool_calls or []
            ],
            (usage.prompt_tokens - cached, cached, usage.completion_tokens),
        )


class ResponsesSdk(OpenAISdk):
    api = "openai-responses"

    def user(self, text, image):
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
        return {"role": "user", "content": [{"type": "input_text", "text": text}, picture] if image else text}

    def result(self, call, text):
        return {"type": "function_call_output", "call_id": call.id, "output": text}

    def send(self, stream, tools):
        offered = [{"type": "function", "name": name, "parameters": SCHEMA} for name in tools]
        options = {"model": "m", "instructions": SYSTEM, "input": self.history, "tools": offered}
        if stream:
            with self.client.responses.stream(**options) as events:
                self.deltas.extend(e.delta for e in events if e.type == "response.output_text.delta")
                response = events.get_final_response()
        else:
            response = self.client.responses.create(**options)
        items, usage = response.output, response.usage
        self.history += items
        cached = usage.input_tokens_details.cached_tokens
        return Heard(
            response.output_text,
            "".join(item.summary[0].text for item in items if item.type == "reasoning"),
            [
                ToolCall(i.name, json.loads(i.arguments), i.call_id)
                for i in items
                if i.type == "function_call"
            ],
            (usage.input_tokens - cached, cached, usage.output_tokens),
        )


class GeminiSdk(Sdk):
    api = "gemini"
    error = genai.errors.APIError

    def connect(self, url):
        return genai.Client(vertexai=False, api_key=KEY, http_options={"base_url": url})

    def failure(self, error):
        return error.code, error.message

    def user(self, text, image):
        pictures = [types.Part.from_bytes(data=b"png", mime_type="image/png")] if image else []
        return types.Content(role="user", parts=[types.Part(text=text), *pictures])

    def result(self, call, text):
        response = types.FunctionResponse(id=call.id, name=call.name, response={"output": text})
        return types.Content(role="user", parts=[types.Part(function_response=response)])

    def send(self, stream, tools):
        offered = [{"function_declarations": [{"name": name}]} for name in tools]
        options = {
            "model": "m",
            "contents": self.history,
            "config": {"system_instruction": SYSTEM, "tools": offered},
        }
        models = self.client.models
        parts = []
        for chunk in (
            models.generate_content_stream(**options) if stream else [models.generate_content(**options)]
        ):
            new = chunk.candidates[0].content.parts
            self.deltas += [part.text for part in new if part.text and not part.thought]
            parts += new
        self.history.append(types.Content(role="model", parts=parts))
        usage = chunk.usage_metadata
        cached = usage.cached_content_token_count
        calls = [part.function_call for part in parts if part.function_call]
        return Heard(
            "".join(part.text or "" for part in parts if not part.thought),
            "".join(part.text for part in parts if part.thought),
            [ToolCall(call.name, call.args, call.id) for call in calls],
            (usage.prompt_token_count - cached, cached, usage.candidates_token_count),
        )


SDKS = {sdk.api: sdk for sdk in (AnthropicSdk, ChatSdk, ResponsesSdk, GeminiSdk)}


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "GOOGLE_", "GEMINI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(params=SDKS)
def sdk(request, model):
    sdk = SDKS[request.param](model)
    with sdk.client:
        yield sdk
