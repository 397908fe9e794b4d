"""The stand-in's parsed output as the events of each API, in the order and shape that vLLM gives them."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Literal, NamedTuple

from bench.chaos.cuts.model import Json


class Delta(NamedTuple):
    """A piece of parsed output. That of a `call` is the tool's name, and begins the call."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    piece: str


class _Block(NamedTuple):
    kind: str
    name: str
    pieces: list[str]


def chat_events(key: str, body: Json, deltas: Sequence[Delta], prompt: int, output: int) -> Iterator[str]:
    head = {"id": f"chatcmpl-{key}", "object": "chat.completion.chunk", "created": 1, "model": body["model"]}
    options = body.get("stream_options", {})

    def chunk(delta: Json, finish_reason: str | None = None, **more: Json) -> str:
        return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]} | more)

    def usage(tokens: int) -> Json:
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}}

    counts_always = options.get("continuous_usage_stats")
    yield chunk({"role": "assistant", "content": ""}, **usage(0) if counts_always else {})
    index = -1
    for kind, piece in deltas:
        if kind == "call":
            index += 1
            call = {"id": f"call_{key}_{index}", "type": "function", "index": index, "function": {"name": piece}}
            yield chunk({"tool_calls": [call]})
        elif kind == "arguments":
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        else:
            yield chunk({"content" if kind == "text" else "reasoning": piece})
    yield chunk({}, "stop" if index < 0 else "tool_calls", **usage(output) if counts_always else {})
    if options.get("include_usage"):
        yield _event(head | {"choices": []} | usage(output))
    yield "data: [DONE]\n\n"


def message_events(key: str, body: Json, deltas: Sequence[Delta], prompt: int, output: int) -> Iterator[str]:
    message = {"id": f"chatcmpl-{key}", "type": "message", "role": "assistant", "content": [], "model": body["model"]}
    usage = {"input_tokens": prompt, "output_tokens": 0}
    yield _event({"type": "message_start", "message": message | {"usage": usage}})
    blocks = _blocks(deltas)
    for index, (kind, name, pieces) in enumerate(blocks):
        block, delta_type, field = {
            "reasoning": ({"type": "thinking", "thinking": ""}, "thinking_delta", "thinking"),
            "text": ({"type": "text", "text": ""}, "text_delta", "text"),
            "call": (
                {"type": "tool_use", "id": f"call_{key}_{index}", "name": name, "input": {}},
                "input_json_delta",
                "partial_json",
            ),
        }[kind]
        yield _event({"type": "content_block_start", "index": index, "content_block": block})
        signature = [{"type": "signature_delta", "signature": key}] if kind == "reasoning" else []
        for delta in [{"type": delta_type, field: piece} for piece in pieces] + signature:
            yield _event({"type": "content_block_delta", "index": index, "delta": delta})
        yield _event({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": "tool_use" if any(block.name for block in blocks) else "end_turn", "stop_sequence": None}
    yield _event({"type": "message_delta", "delta": ending, "usage": usage | {"output_tokens": output}})
    yield _event({"type": "message_stop"})


def response_events(key: str, body: Json, deltas: Sequence[Delta], prompt: int, output: int) -> Iterator[str]:
    numbers, items = count(), []

    def event(name: str, /, **fields: object) -> str:
        return _event({"type": f"response.{name}", "sequence_number": next(numbers), **fields})

    response = {"id": f"resp_{key}", "object": "response", "created_at": 1, "model": body["model"], "output": []}
    yield event("created", response=response | {"status": "in_progress"})
    yield event("in_progress", response=response | {"status": "in_progress"})
    for index, (kind, name, pieces) in enumerate(_blocks(deltas)):
        whole, place = "".join(pieces), {"item_id": f"item_{key}_{index}", "output_index": index}
        item: Json = {"id": place["item_id"], "status": "in_progress"}
        if kind == "call":
            item |= {"type": "function_call", "call_id": f"call_{key}_{index}", "name": name, "arguments": ""}
            yield event("output_item.added", output_index=index, item=item)
            yield from (event("function_call_arguments.delta", **place, delta=piece) for piece in pieces)
            yield event("function_call_arguments.done", **place, name=name, arguments=whole)
            item["arguments"] = whole
        else:
            is_text, place = kind == "text", place | {"content_index": 0}
            message = {"type": "message", "role": "assistant", "content": []}
            item |= message if is_text else {"type": "reasoning", "summary": []}
            part = {"type": "output_text", "annotations": []} if is_text else {"type": "reasoning_text"}
            more = {"logprobs": []} if is_text else {}
            yield event("output_item.added", output_index=index, item=item)
            yield event("content_part.added", **place, part=part | {"text": ""})
            yield from (event(f"{part['type']}.delta", **place, **more, delta=piece) for piece in pieces)
            yield event(f"{part['type']}.done", **place, **more, text=whole)
            yield event("content_part.done", **place, part=part | {"text": whole})
            item["content"] = [part | {"text": whole}]
        items.append(item | {"status": "completed"})
        yield event("output_item.done", output_index=index, item=items[-1])
    usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
    yield event("completed", response=response | {"status": "completed", "output": items, "usage": usage})


def _blocks(deltas: Sequence[Delta]) -> list[_Block]:
    blocks: list[_Block] = []
    for kind, piece in deltas:
        if kind == "call":
            blocks.append(_Block(kind, piece, []))
        elif blocks and kind in ("arguments", blocks[-1].kind):
            blocks[-1].pieces.append(piece)
        else:
            blocks.append(_Block(kind, "", [piece]))
    return blocks


def _event(fields: Json) -> str:
    name = f"event: {fields['type']}\n" if "type" in fields else ""
    return f"{name}data: {json.dumps(fields, separators=(',', ':'))}\n\n"
