"""Chats with images, in each API, that share more or less with the requests before them."""

import base64
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from bench.real_engines.client import Json, Reply, new_text, streamed
from bench.real_engines.engines import BLOCK_SIZE, CHAT, MESSAGES, RESPONSES
from bench.real_engines.install import MODEL

Part = str | bytes | Json
"""A text, a PNG file, or a part as it is sent."""


class Fleet(Protocol):
    def ask(self, case: str, route: str, body: Json) -> Reply: ...

    def restart_conductor(self) -> None: ...


def png(rows: list[bytes]) -> bytes:
    """A byte is one grey pixel."""
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = (b"IHDR" + struct.pack(">2I5B", len(rows[0]), len(rows), 8, 0, 0, 0, 0), b"IDAT" + pixels, b"IEND")
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


BLACK, GREY, WHITE = (png([bytes([shade]) * 64] * 64) for shade in (0, 128, 255))


def written(route: str, part: Part) -> Json:
    if isinstance(part, dict):
        return part
    if isinstance(part, str):
        return {"type": "input_text" if route == RESPONSES else "text", "text": part}
    data = base64.b64encode(part).decode()
    url = f"data:image/png;base64,{data}"
    images: dict[str, Json] = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
    }
    return images[route]


@dataclass(frozen=True)
class Chat:
    """Each begins with a text of its own. So it is cold, though the engine encodes only three images in all."""

    route: str
    turns: tuple[tuple[Part, ...] | str, ...]
    """The user's parts and the assistant's texts."""

    def then(self, *parts: Part, reply: str = "I see.") -> "Chat":
        return Chat(self.route, (*self.turns, reply, parts))

    @property
    def body(self) -> Json:
        messages = [
            {"role": "assistant", "content": turn}
            if isinstance(turn, str)
            else {"role": "user", "content": [written(self.route, part) for part in turn]}
            for turn in self.turns
        ]
        fields = {"input": messages, "max_output_tokens": 1}
        if self.route != RESPONSES:
            fields = {"messages": messages, "max_tokens": 1}
        return {"model": MODEL, "temperature": 0, **fields}


def _blocks(count: int) -> str:
    return new_text(count * BLOCK_SIZE)


def _opener(route: str) -> Callable[..., Chat]:
    intro = _blocks(1)
    return lambda *parts: Chat(route, ((intro, *parts),))


def run_cases(fleet: Fleet, route: str) -> None:
    def ask(case: str, chat: Chat) -> Chat:
        fleet.ask(case, route, chat.body)
        return chat

    opening, report = _opener(route), _blocks(5)
    first = ask("First turn", opening(BLACK, f"{report} {_blocks(2)}"))
    fleet.ask("Next turn", route, streamed(route, (second := first.then(_blocks(2))).body))
    ask("Same image, another question", opening(BLACK, _blocks(2)))
    ask("Same image and long text, then another question", opening(BLACK, f"{report} {_blocks(2)}"))
    ask("Same text, another image", opening(GREY, f"{report} {_blocks(2)}"))
    note, question = _blocks(2), _blocks(3)
    third = ask("Second image in a later turn", second.then(note, GREY, f"{question} {_blocks(2)}"))
    ask("Another second image", second.then(note, WHITE, question))
    ask("Edited last turn", second.then(note, GREY, f"{question} {_blocks(2)}"))
    fleet.restart_conductor()
    ask("Next turn after a conductor restart", third.then(_blocks(2)))
    opening = _opener(route)
    ask("First turn", opening(BLACK, note, GREY, question))
    ask("Two images in a turn, the second changed", opening(BLACK, note, WHITE, question))


def run_chat_cases(fleet: Fleet) -> None:
    """Those that need a field which only chat completions have."""
    first = _opener(CHAT)(BLACK, _blocks(2))
    reply = fleet.ask("First turn", CHAT, first.body | {"max_tokens": 70, "min_tokens": 70, "logit_bias": _ONE_WORD})
    fleet.ask("Next turn, with a long reply", CHAT, first.then(_blocks(2), reply=reply.text.strip()).body)

    opening, text = _opener(CHAT), _blocks(2)
    fleet.ask("First turn", CHAT, opening(written(CHAT, GREY) | {"uuid": "grey"}, text).body)
    by_name = opening({"type": "image_url", "image_url": None, "uuid": "grey"}, text)
    fleet.ask("Next turn, the image given by its `uuid` alone", CHAT, by_name.then(_blocks(2)).body)

    first = _opener(CHAT)(WHITE, _blocks(2))
    fleet.ask("First turn", CHAT, first.body)
    fleet.ask("Next turn in another API", MESSAGES, Chat(MESSAGES, first.turns).then(_blocks(2)).body)


def run_tool_cases(fleet: Fleet, route: str) -> None:
    """Screenshots as the results of tool calls, as Claude Code and Codex send them."""
    body, key = _opener(route)(_blocks(1)).body, "input" if route == RESPONSES else "messages"
    first = body[key] + _screenshot(route, "call_1", BLACK)
    fleet.ask("First turn", route, body | {key: first})
    second = [*first, *Chat(route, ("I see.", (_blocks(3),))).body[key]]
    fleet.ask("Next turn after a tool's screenshot", route, body | {key: second})
    for case, image in (("Second screenshot", GREY), ("Another second screenshot", WHITE)):
        fleet.ask(case, route, body | {key: second + _screenshot(route, "call_2", image)})


def _screenshot(route: str, call: str, image: bytes) -> list[Json]:
    result = [written(route, "The screen:"), written(route, image)]
    if route == RESPONSES:
        return [
            {"role": "assistant", "content": "I will look."},
            {"type": "function_call", "call_id": call, "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call, "output": result},
        ]
    use = {"type": "tool_use", "id": call, "name": "look", "input": {}}
    return [
        {"role": "assistant", "content": [written(route, "I will look."), use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": result}]},
    ]


_ONE_WORD = {"1573": 100}
"""A reply that repeats one word is tokenized again as it was generated."""
