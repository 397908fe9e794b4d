"""Reads a request's `Content` from its body, without a tokenizer or a template.

Whatever clients change from turn to turn and engines leave out of the prompt is left out here too: `cache_control`,
ids, the billing header, and whether a lone text is a string or a list. Media count by their bytes or their URL, which
is never fetched.
"""

import asyncio
import struct
from itertools import accumulate
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from coordinator.core.content import Content
from coordinator.routing.prompt_size import BYTES_PER_TOKEN, CHAT_KEYS
from coordinator.routing.request import RouteRequest
from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body
from engine_adapters.chat.conversation import BILLING_HEADER
from engine_adapters.chat.rendered import MEDIA_TOKENS

MAX_PARTS = 8192
"""A longer request is known by its start."""
CUT_BYTES = 256
"""Texts before the first reply are cut this finely, since requests often share only the start of one."""
MAX_CUTS = 32
"""Past so many cuts of one text, each further run of as many is four times as coarse."""
FRAME_BYTES = 16
"""Stands for what a template puts around a part."""

_INLINE_BYTES = 2 << 20
_INLINE_VALUES = 16_384
_TALKERS = {"user": 1, "assistant": 2}
_SEEDS = {**_TALKERS, "system": 3, "developer": 4, "tool": 5}
"""A text's hash is seeded by its role."""
_OPENING_KINDS = ("system", "developer", "user", "additional_tools")
_TEXT_TYPES = frozenset({"text", "input_text", "output_text"})
_MEDIA_TYPES = frozenset(
    {"image", "image_url", "input_image", "image_pil", "image_embeds", "computer_screenshot", "document", "file"}
    | {"input_file", "audio", "audio_url", "input_audio", "audio_embeds", "video", "video_url", "input_video"}
)
_PART_FEATURES = {
    **dict.fromkeys(("tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("tool_result", "function_call_output"), "tool_results"),
    **dict.fromkeys(("thinking", "redacted_thinking", "reasoning", "reasoning_text"), "reasoning_content"),
    **dict.fromkeys(("custom_tool_call", "custom_tool_call_output"), "custom_tools"),
    **dict.fromkeys(("tool_reference", "tool_search_call", "tool_search_output"), "deferred_tools"),
}
_TOOL_FEATURES = {"namespace": "namespace_tools", "custom": "custom_tools", "tool_search": "deferred_tools"}
_SETTING_FEATURES = {
    **dict.fromkeys(("reasoning_effort", "reasoning", "thinking", "output_config"), "reasoning_settings"),
    **{name: name for name in ("documents", "chat_template_kwargs", "response_format", "tool_choice")},
    "continue_final_message": "continued_reply",
}
_pack = msgspec.msgpack.Encoder().encode


async def content_of(request: RouteRequest) -> Content | None:
    """For a request that tokenizing has been tried on. None where content could add nothing to its ids."""
    api, body = request.api, request.body
    if not api.is_chat and request.has_all_ids and "prompt_cache_key" not in body.fields:
        return None
    if api.cache_limit(body.fields) is not None:
        return None
    if len(body.raw) <= _INLINE_BYTES and body.values <= _INLINE_VALUES:
        return read_content(api, body.fields)
    return await asyncio.to_thread(read_content, api, body.fields)


def read_content(api: Api, body: Body) -> Content | None:
    """None for a batch, and for a body so malformed that the engine will refuse it."""
    if api.batch_size(body) is not None:
        return None
    reader = _Reader()
    try:
        if api.is_chat:
            reader.chat(api, body)
        elif isinstance(text := body.get(api.text_key or ""), str):
            for key in filter(body.get, api.media_keys):
                reader.media(body[key])
            reader.text(text, 0)
    except (TypeError, LookupError, AttributeError, RecursionError):
        return None
    return reader.content(body.get("prompt_cache_key"))


class _Reader:
    """Collects the hash and the size of each part."""

    __slots__ = ("_features", "_hashes", "_media", "_opening", "_room", "_sizes")

    def __init__(self) -> None:
        self._hashes: list[bytes] = []
        self._sizes: list[int] = []
        self._media: list[int] = []
        self._features: dict[str, int] = {}
        self._opening: int | None = None
        """How many parts come before the first reply, once that is known."""
        self._room = MAX_PARTS
        """How many more entries of lists within messages may be read."""

    def content(self, cache_key: object) -> Content | None:
        key = xxh3_64_intdigest(_as_bytes(cache_key)) if cache_key and isinstance(cache_key, str) else None
        hashes, sizes = self._hashes[:MAX_PARTS], self._sizes[:MAX_PARTS]
        if not hashes and key is None:
            return None
        ends = struct.pack(f"<{len(sizes)}I", *accumulate(sizes))
        opening = xxh3_64_intdigest(b"".join(hashes[: self._opening]))
        follow_up = self._opening is not None
        return Content(b"".join(hashes), ends, tuple(self._media), self._features, opening, follow_up, key)

    def chat(self, api: Api, body: Body) -> None:
        for name in _SETTING_FEATURES.keys() & body.keys():
            if body[name] and body[name] != "auto":
                self._note(_SETTING_FEATURES[name])
        if tools := body.get("tools"):
            self._tools(tools)
        items_key, *system_keys = CHAT_KEYS.get(api.route, ("messages",))
        for key in filter(body.get, system_keys):
            self._message({"role": "system", "content": body[key]})
        items = body.get(items_key) or []
        hashes, sizes, in_opening = self._hashes, self._sizes, True
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items[:MAX_PARTS]:
            # Most messages of a long chat are a role and a text, and take this short way to the same result.
            if not in_opening and len(item) == 2 and (seed := _TALKERS.get(item.get("role", ""))):
                text = item.get("content")
                if text and type(text) is str:
                    hashes.append(xxh3_64_digest(data := text.encode("utf-8", "surrogatepass"), seed))
                    sizes.append(len(data) + FRAME_BYTES)
                    continue
            self._message(item)
            in_opening = self._opening is None

    def text(self, text: str, seed: int) -> None:
        if self._opening is None and text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2]
        data, start = text.encode(errors="surrogatepass"), 0
        if self._opening is None:
            step = CUT_BYTES
            while len(data) - start > step and len(self._hashes) < MAX_PARTS:
                starts = range(start, len(data) - step, step)[:MAX_CUTS]
                self._hashes += [xxh3_64_digest(data[at : at + step], seed) for at in starts]
                self._sizes += [step] * len(starts)
                start = starts[-1] + step
                if len(starts) < MAX_CUTS:
                    break
                step *= 4
        if data:
            self._hashes.append(xxh3_64_digest(data[start:], seed))
            self._sizes.append(len(data) - start + FRAME_BYTES)

    def media(self, value: object) -> None:
        self._media.append(len(self._hashes))
        self._hashes.append(xxh3_64_digest(_as_bytes(value)))
        self._sizes.append(MEDIA_TOKENS * BYTES_PER_TOKEN)

    def _whole(self, value: object) -> None:
        data = _as_bytes(value)
        self._hashes.append(xxh3_64_digest(data))
        self._sizes.append(len(data))

    def _note(self, feature: str) -> None:
        if feature not in self._features:
            self._features[feature] = len(self._hashes)

    def _tools(self, tools: list[dict[str, Any]]) -> None:
        self._note("tools")
        shown = []
        for tool in tools[:MAX_PARTS]:
            if (kind := tool.get("type")) not in ("function", None):
                self._note(_TOOL_FEATURES.get(kind, "other_tools"))
            if tool.get("defer_loading"):
                self._note("deferred_tools")
            shown.append(_without_cache_control(tool) if "cache_control" in tool else tool)
        self._whole(shown)

    def _message(self, item: dict[str, Any]) -> None:
        role = item.get("role")
        if self._opening is None and (role or item.get("type")) not in _OPENING_KINDS:
            self._opening = len(self._hashes)
            self._note("assistant_message")
        if role is None:
            self._parts([item], 0)
            return
        if role == "tool":
            self._note("tool_results")
        elif role == "developer":
            self._note("developer_message")
        elif role == "system":
            self._note("system_message" if self._opening is None else "late_system_message")
        if thought := item.get("reasoning_content") or item.get("reasoning"):
            self._note("reasoning_content")
            self._whole(thought)
        self._parts(item.get("content"), _SEEDS.get(role, 0))
        if calls := item.get("tool_calls"):
            self._note("tool_calls")
            self._whole(calls)

    def _parts(self, parts: Any, seed: int) -> None:
        if type(parts) is str:
            self.text(parts, seed)
        elif type(parts) is list:
            parts = parts[: self._room]
            self._room -= len(parts)
            if len(parts) > 1:
                self._note("content_parts")
            for part in parts:
                self._part(part, seed)
        elif parts is not None:
            self._whole(parts)

    def _part(self, part: Any, seed: int) -> None:
        if type(part) is not dict:
            self._parts(part, seed)
        elif (kind := part.get("type", "")) in _TEXT_TYPES:
            self._parts(part.get("text"), seed)
        elif kind in _MEDIA_TYPES or "image_url" in part:
            self.media(_without_cache_control(part))
        else:
            self._note(_PART_FEATURES.get(kind, "other_content"))
            if inner := part.get("content") or part.get("output"):
                self._parts(inner, _SEEDS["tool"])
            else:
                self._whole(_without_cache_control(part) if "cache_control" in part else part)


def _without_cache_control(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key != "cache_control"}


def _as_bytes(value: object) -> bytes:
    try:
        return _pack(value)
    except (UnicodeEncodeError, OverflowError):
        # JSON allows half of a surrogate pair, and integers of any size.
        return ascii(value).encode()
