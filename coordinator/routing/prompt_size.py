"""A guess at a prompt's tokens, for requests that are not tokenized.

Only what an engine would put in the prompt counts. Unknown fields, white space and base64 cost it no prefill, and
booking them would hold other requests back from an idle rank.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

from coordinator.core.content import BYTES_PER_TOKEN
from coordinator.routing.dense_members import Unbuilt
from engine_adapters.apis import Api
from engine_adapters.chat.rendered import MEDIA_TOKENS

MAX_VISITED_VALUES = 8192
"""A few milliseconds' work. Of a larger prompt only a sample is read."""

CHAT_KEYS = {"messages": ("messages", "system"), "responses": ("input", "instructions")}
_PASSED_THROUGH_KEYS = (
    *("input", "inputs", "messages", "prompt", "text", "texts", "input_ids", "query", "queries", "documents"),
    *("items", "text_1", "text_2", "data_1", "data_2", "data"),
)
_TEXT_KEYS = ("content", "text", "output", "tool_calls", "function", "arguments", "thinking", "reasoning_content")
MEDIA_KEYS = frozenset(
    {"image_url", "audio_url", "video_url", "input_audio", "image", "image_embeds", "source", "file", "file_data"}
)
_SAMPLED_CHARS = 1024
_UNBUILT_ENTRY_TOKENS = 32
"""The entries of an unbuilt member are short, or else padded."""


def estimate_tokens(api: Api, body: Mapping[str, Any]) -> int:
    # Each entry is a value, how many like it that stands for, and whether it goes into the prompt whole, as JSON.
    pending: list[tuple[Any, float, bool]] = [(body[key], 1, False) for key in _prompt_keys(api) if key in body]
    if api.is_chat and "tools" in body:
        pending.append((body["tools"], 1, True))
    tokens, room = 0.0, MAX_VISITED_VALUES // 2
    for value, weight, is_json in islice(pending, MAX_VISITED_VALUES):
        children: list[Any] = []
        if isinstance(value, str):
            tokens += weight * _text_tokens(value)
        elif isinstance(value, msgspec.Raw):
            tokens += weight * len(value) / BYTES_PER_TOKEN
        elif isinstance(value, Unbuilt):
            as_text = len(value.text) / BYTES_PER_TOKEN
            tokens += as_text if is_json else min(as_text, value.entries * _UNBUILT_ENTRY_TOKENS)
        elif isinstance(value, list):
            if value and type(value[0]) is int:
                tokens += weight * len(value)
            else:
                children = value
        elif not isinstance(value, dict):
            tokens += weight * is_json
        elif is_json:
            tokens += weight * 2 * len(value)
            children = list(value.values())
        elif _is_media(value):
            tokens += weight * MEDIA_TOKENS
        else:
            children = [value[key] for key in _TEXT_KEYS if key in value]
            if "input" in value:
                pending.append((value["input"], weight, True))
        if children:
            # A list takes at most a quarter of the room that is left, so that there is some for what it holds.
            sample = children[:: -(-len(children) // max(room // 4, 1))]
            room -= len(sample)
            pending += [(child, weight * len(children) / len(sample), is_json) for child in sample]
    return round(tokens)


def _prompt_keys(api: Api) -> tuple[str, ...]:
    if api.is_chat:
        return CHAT_KEYS.get(api.route, ("messages",))
    return tuple({api.text_key or "", api.ids_key or ""} - {""}) if api.generates else _PASSED_THROUGH_KEYS


def _is_media(part: dict[str, Any]) -> bool:
    return "role" not in part and any(key in part for key in MEDIA_KEYS)


def _text_tokens(text: str) -> float:
    if text.startswith("data:") and ";base64," in text[:100]:
        return MEDIA_TOKENS
    if text.isascii():
        return len(text) / BYTES_PER_TOKEN
    sample = text[:_SAMPLED_CHARS]
    return len(text) * len(sample.encode(errors="replace")) / len(sample) / BYTES_PER_TOKEN
