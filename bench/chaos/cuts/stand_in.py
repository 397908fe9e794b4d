"""An engine with a reasoning parser and a tool parser, and a model that repeats its last turn.

It follows vLLM 0.32: its parsers see only new text, and learn from the prompt only whether reasoning is open. If the
prompt's unfinished turn is not exactly how the last one began, the model says so instead of going on.
"""

import json
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from bench.chaos.cuts.model import CHAT, MESSAGES, RESPONSES, Json
from bench.chaos.cuts.stand_in_events import Delta, chat_events, message_events, response_events
from engine_adapters.apis import API_BY_PATH
from engine_adapters.chat.dialects import dialect_name
from engine_adapters.chat.renderer import ChatRenderer

MODEL = "chaos"
VERSION = "0.32.0"

_DIALECT = dialect_name("vllm", VERSION)
_EVENTS = {CHAT: chat_events, MESSAGES: message_events, RESPONSES: response_events}
_assistant_turns = re.compile(r"<\|im_start\|>assistant\n(.*?)(?:<\|im_end\|>|\Z)", re.DOTALL).findall
_call_start = re.compile(r'\n\{"name": "(\w+)", "arguments": (.*)', re.DOTALL).match
_CALL_OPENS, _CALL_CLOSES = "<tool_call>", "}\n</tool_call>"


class StandIn:
    """Its `handle` answers one HTTP request."""

    def __init__(self, model_folder: Path) -> None:
        self._renderer = ChatRenderer.load(model_folder)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = json.loads(await request.content.read() or "{}")
        if request.path in _EVENTS:
            return web.Response(text=self._stream(request.path, body), content_type="text/event-stream")
        if request.path == "/tokenize":
            ids = self._renderer.encode("chat" if "messages" in body else "completions", body, _DIALECT)[0]
            return web.json_response({"tokens": ids, "count": len(ids)})
        models = {"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 4096}]}
        found = {"/health": {}, "/version": {"version": VERSION}, "/v1/models": models}.get(request.path)
        return web.json_response(found, status=404 if found is None else 200)

    def _stream(self, path: str, body: Json) -> str:
        renderer = self._renderer
        ids = body.get("kv_transfer_params", {}).get("prompt_token_ids")
        ids = ids or renderer.encode(API_BY_PATH[path].route, body, _DIALECT)[0]
        *_, last, begun = _assistant_turns(renderer.decode(ids, skip_special_tokens=False))
        rest = last.removeprefix(begun) if last.startswith(begun) else " (this is not how I began)"
        tokens = [renderer.decode([token]) for token in renderer.encode_text(rest, add_special_tokens=False)]
        deltas = list(_parse(tokens, is_reasoning=begun.startswith("<think>") and "</think>" not in begun))
        return "".join(_EVENTS[path](uuid.uuid4().hex, body, deltas, len(ids), len(tokens) + 1))


def _parse(tokens: list[str], is_reasoning: bool) -> Iterator[Delta]:
    """What might be the start of a mark is kept back until it is known not to be."""
    unsent, in_call, name = "", False, None
    for token in tokens:
        if token in ("<think>", "</think>"):
            is_reasoning = token == "<think>"
            continue
        if is_reasoning:
            yield Delta("reasoning", token)
            continue
        unsent += token
        if in_call and name is None:
            if not (found := _call_start(unsent)):
                continue
            name, unsent = found.groups()
            yield Delta("call", name)
        mark = _CALL_CLOSES if in_call else _CALL_OPENS
        before, has_mark, after = unsent.partition(mark)
        kept = 0 if has_mark else max(size for size in range(len(mark)) if before.endswith(mark[:size]))
        if piece := before[: len(before) - kept]:
            yield Delta("arguments" if in_call else "text", piece)
        unsent = after if has_mark else before[len(before) - kept :]
        if has_mark:
            in_call, name = not in_call, None
    if unsent:
        yield Delta("text", unsent)
