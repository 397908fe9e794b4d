"""One conversation, written in each API, and what a reply in any of them says."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from bench.real_engines.engines import CHAT, COMPLETIONS, GENERATE, HTTP, MESSAGES, RESPONSES
from bench.real_engines.install import MODEL

Json = dict[str, Any]

TOKENS_PER_SENTENCE = 12
_SCHEMA = {"type": "object", "properties": {"shop": {"type": "integer"}}, "required": ["shop"]}
_DESCRIBED_TOOL = {"name": "sales", "description": "What a shop sold"}
_BARE_TOOL = {"name": "stock"}
_ARGUMENTS = {"shop": 7}
_RESULT = "12 ropes"


def new_text(tokens: int) -> str:
    """Prose of about this many tokens, which no engine has seen."""
    goods = ("apples", "nails", "ropes", "lamps", "tiles")
    sentences = range(max(1, tokens // TOKENS_PER_SENTENCE))
    return " ".join(
        f"Shop {random.randrange(1000)} sold {random.randrange(100)} {random.choice(goods)} today." for _ in sentences
    )


def request_body(route: str, system: str, question: str = "Which shop comes first?", max_tokens: int = 1) -> Json:
    """A greedy request. The routes without messages get the two texts as one prompt."""
    user = {"role": "user", "content": question}
    if route == GENERATE:
        return {"text": f"{system}\n{question}", "sampling_params": {"max_new_tokens": max_tokens, "temperature": 0}}
    fields: dict[str, Json] = {
        COMPLETIONS: {"prompt": f"{system}\n{question}", "max_tokens": max_tokens},
        CHAT: {"messages": [{"role": "system", "content": system}, user], "max_tokens": max_tokens},
        MESSAGES: {"system": system, "messages": [user], "max_tokens": max_tokens},
        # SGLang generates two tokens fewer than this.
        RESPONSES: {"instructions": system, "input": [user], "max_output_tokens": max(3, max_tokens)},
    }
    return {"model": MODEL, "temperature": 0, **fields[route]}


def streamed(route: str, body: Json) -> Json:
    usage = {"stream_options": {"include_usage": True}} if route in (COMPLETIONS, CHAT) else {}
    return body | {"stream": True} | usage


def with_tools(route: str, body: Json) -> Json:
    """Offers two tools, of which one has no description, as engines fill that in differently."""
    tools = (_DESCRIBED_TOOL, _BARE_TOOL)
    offered = {
        CHAT: [{"type": "function", "function": tool | {"parameters": _SCHEMA}} for tool in tools],
        MESSAGES: [tool | {"input_schema": _SCHEMA} for tool in tools],
        RESPONSES: [{"type": "function", **tool, "parameters": _SCHEMA} for tool in tools],
    }
    return body | {"tools": offered[route]} if route in offered else body


def after_tool_call(route: str, body: Json) -> Json:
    """The next turn: the assistant has called a tool, and here is the result."""
    function = {"name": _DESCRIBED_TOOL["name"], "arguments": json.dumps(_ARGUMENTS)}
    call = {"type": "tool_use", "id": "call_1", "name": function["name"], "input": _ARGUMENTS}
    as_text = f"\n{json.dumps(function)}\n{_RESULT}\n"
    chat = [
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "call_1", "content": _RESULT},
    ]
    messages = [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": _RESULT}]},
    ]
    responses = [
        {"type": "function_call", "call_id": "call_1", **function},
        {"type": "function_call_output", "call_id": "call_1", "output": _RESULT},
    ]
    name, more = {
        COMPLETIONS: ("prompt", as_text),
        GENERATE: ("text", as_text),
        CHAT: ("messages", chat),
        MESSAGES: ("messages", messages),
        RESPONSES: ("input", responses),
    }[route]
    return body | {name: body[name] + more}


@dataclass
class Reply:
    """A whole reply: its one JSON document, or that of each event."""

    route: str
    status: int
    headers: httpx.Headers
    documents: list[Json] = field(default_factory=list)

    def __repr__(self) -> str:
        ours = {name: value for name, value in self.headers.items() if name.startswith("x-kv-")}
        return f"<{self.route} {self.status} {ours} {json.dumps(self.documents[-2:])[-700:]}>"

    @property
    def succeeded(self) -> bool:
        errors = (each.get("error") or each.get("type") == "response.failed" for each in self.documents)
        return self.status == 200 and not any(errors)

    @property
    def instance(self) -> str:
        return self.headers["x-kv-instance"]

    @property
    def rank(self) -> int:
        return int(self.headers["x-kv-dp-rank"])

    @property
    def predicted_tokens(self) -> int:
        return int(self.headers["x-kv-predicted-cached-tokens"])

    @property
    def usage(self) -> Json:
        """Every count that the reply gave, with its last value."""
        parts = (each.get("message") or each.get("response") or each for each in self.documents)
        counts = (part.get("usage") or part.get("meta_info") or {} for part in parts)
        return {name: value for each in counts for name, value in each.items() if value is not None}

    @property
    def reported_tokens(self) -> int:
        usage = self.usage
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
        return int(details.get("cached_tokens") or usage.get("cache_read_input_tokens", 0))

    @property
    def prompt_tokens(self) -> int:
        usage = self.usage
        parts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return sum(usage.get(name, 0) for name in parts)

    @property
    def text(self) -> str:
        if self.route == GENERATE:
            return str(self.documents[-1]["text"])
        return "".join(piece or "" for document in self.documents for piece in _text_pieces(document))


def _text_pieces(document: Json) -> Iterator[str | None]:
    for choice in document.get("choices", ()):
        yield choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
    match document.get("type") or document.get("object"):
        case "content_block_delta":
            yield document["delta"].get("text")
        case "response.output_text.delta":
            yield document["delta"]
        case "message" | "response":
            yield from (part.get("text") for item in document.get("output", [document]) for part in item["content"])


def send(
    url: str,
    route: str,
    body: Json,
    headers: dict[str, str] | None = None,
    on_event: Callable[[Reply], None] = lambda _: None,
) -> Reply:
    with HTTP.stream("POST", url + route, json=body, headers=headers) as response:
        reply = Reply(route, response.status_code, response.headers)
        if "event-stream" not in response.headers.get("content-type", ""):
            reply.documents.append(json.loads(response.read()))
            return reply
        for line in response.iter_lines():
            if line.startswith("data:") and line != "data: [DONE]":
                reply.documents.append(json.loads(line.removeprefix("data:")))
                on_event(reply)
    return reply
