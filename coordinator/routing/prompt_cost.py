"""Finds the requests that are too costly to render, or even to hash.

A thread does not help with those. Joining a text or writing a value as JSON holds the GIL from start to end.
"""

import asyncio
import sys
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from coordinator.core.content import Content
from coordinator.routing.body import JsonBody
from coordinator.routing.content import content_of
from coordinator.routing.dense_members import Unbuilt
from coordinator.routing.json_strings import MAX_TEXT_BYTES, WIDE_CHAR_BYTES, text_bytes
from coordinator.routing.prompt_size import CHAT_KEYS, MEDIA_KEYS
from coordinator.routing.request import RouteRequest
from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body

MAX_NUMBERS = 1 << 15
"""Writing one takes up to a microsecond. A long integer counts once for each 64 bits."""
MAX_WIDE_CHARS = 1 << 21
"""In texts that have an emoji. With their copies, those take about 12 times their bytes."""
MAX_JSON_CHARS = 1 << 22
"""In tools and their calls, which are escaped on their way into a prompt."""

_CHEAP_BYTES = MAX_WIDE_CHARS
_CHEAP_BYTES_OUTSIDE_STRINGS = 128 << 10
_NOT_RENDERED = ("logit_bias", "allowed_token_ids")
_WRITTEN_AS_JSON = ("input", "arguments", "tools")

_Use = Literal["text", "json", "media"]


class PromptCost(NamedTuple):
    """What can be afforded for one request."""

    why_not_tokenized: str | None = None
    can_hash: bool = True


def may_be_costly(body: JsonBody) -> bool:
    return (
        len(body.raw) > _CHEAP_BYTES or body.bytes_outside_strings > _CHEAP_BYTES_OUTSIDE_STRINGS or not body.is_whole
    )


async def cost_of(request: RouteRequest) -> PromptCost:
    cost = await asyncio.to_thread(measure, request.api, request.body.fields)
    if request.body.is_whole:
        return cost
    return cost._replace(why_not_tokenized="a part of the body is too long or too dense to be read")


async def content_within(cost: PromptCost, request: RouteRequest) -> Content | None:
    """An unbuilt list is known by its start."""
    if not cost.can_hash:
        return None
    if not (body := request.body).is_whole:
        fields = {key: value.start if isinstance(value, Unbuilt) else value for key, value in body.fields.items()}
        request = replace(request, body=JsonBody(body.raw, fields))
        request.body.values = body.values
    return await content_of(request)


def measure(api: Api, fields: Body) -> PromptCost:
    tally = _Tally()
    if api.is_chat:
        turns = CHAT_KEYS.get(api.route, ("messages",))
        for key in fields.keys() - {api.ids_key, *_NOT_RENDERED}:
            value = fields[key]
            for entry in value if key in turns and isinstance(value, list) else [value]:
                tally.add_part(entry, "text" if key in turns else "json")
    else:
        if media := list(filter(None, map(fields.get, api.media_keys))):
            tally.add_part(media, "media")
        if isinstance(text := fields.get(api.text_key or ""), str) or media:
            tally.add_part(text, "text")
    if tally.numbers > MAX_NUMBERS:
        return PromptCost(f"a prompt with more than {MAX_NUMBERS} numbers is not tokenized", can_hash=False)
    can_hash = tally.largest_part_bytes <= MAX_TEXT_BYTES
    if text_bytes(tally.chars, tally.is_ascii) > MAX_TEXT_BYTES:
        most = MAX_TEXT_BYTES // text_bytes(1, tally.is_ascii)
        return PromptCost(f"a prompt of more than {most} characters is not tokenized", can_hash)
    if tally.wide_chars > MAX_WIDE_CHARS:
        return PromptCost(
            f"a prompt with over {MAX_WIDE_CHARS} characters in texts with emoji is not tokenized", can_hash
        )
    if tally.json_chars > MAX_JSON_CHARS:
        return PromptCost(f"tools and calls of more than {MAX_JSON_CHARS} characters are not tokenized", can_hash)
    return PromptCost(None, can_hash)


class _Tally:
    """Adds up what will be in a rendered prompt."""

    def __init__(self) -> None:
        self.chars = self.wide_chars = self.json_chars = self.numbers = 0
        self.is_ascii = True
        self.largest_part_bytes = 0
        """Of the values that are hashed whole: a message without its media, a medium, or all the tools."""

    def add_part(self, part: Any, use: _Use) -> None:
        # What stands for a medium in rendered text is not ASCII.
        self.is_ascii &= use != "media"
        pending, size_bytes = [(part, use)], 0
        while pending and self.numbers <= MAX_NUMBERS:
            value, use = pending.pop()
            if (kind := type(value)) is str:
                size_bytes += text_bytes(len(value), value.isascii())
                if use != "media":
                    self.chars += len(value)
                    self.json_chars += len(value) if use == "json" else 0
                    if not value.isascii() and sys.getsizeof(value) > WIDE_CHAR_BYTES * len(value):
                        self.wide_chars += len(value)
                    # A call's arguments are decoded once more.
                    self.is_ascii &= value.isascii() and not (use == "json" and "\\u" in value)
            elif kind is list:
                if (
                    len(value) > MAX_NUMBERS
                    and sum(type(each) not in (str, list, dict) for each in value) > MAX_NUMBERS
                ):
                    self.numbers += len(value)
                else:
                    pending += [(each, use) for each in value]
            elif kind is dict:
                for key, each in value.items():
                    if use != "text":
                        pending += [(key, use), (each, use)]
                    elif key in MEDIA_KEYS and not (key == "source" and type(each) is str):
                        self.add_part(each, "media")
                    else:
                        pending.append((each, "json" if key in _WRITTEN_AS_JSON else use))
            elif kind is int or kind is float:
                self.numbers += 1 if kind is float else 1 + value.bit_length() // 64
        self.largest_part_bytes = max(self.largest_part_bytes, size_bytes)
