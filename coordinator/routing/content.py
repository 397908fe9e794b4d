"""Reads a request's `Content` from its body, without a tokenizer or a template.

Whatever clients change from turn to turn and engines leave out of the prompt is left out here too: `cache_control`,
the billing header, and whether a lone text is a string or a list. Media count by their bytes or their URL, which
is never fetched.
"""

import asyncio
import struct
from bisect import bisect_left
from itertools import accumulate, pairwise, repeat
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from coordinator.core.content import BYTES_PER_TOKEN, Content
from coordinator.routing.media_identity import media_hash, without_cache_control
from coordinator.routing.prompt_size import CHAT_KEYS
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

_CUT_SIZES = [CUT_BYTES * 4**run for run in range(8) for _ in range(MAX_CUTS)]
_CUT_STARTS = [0, *accumulate(_CUT_SIZES)]
_CUTS = [slice(*ends) for ends in pairwise(_CUT_STARTS)]
_INLINE_BYTES = 2 << 20
_INLINE_VALUES = 16_384
_SEEDS = {"user": 1, "assistant": 2, "system": 3, "developer": 4, "tool": 5}
"""A text's hash is seeded by its role."""
_TOOL_SEED = _SEEDS["tool"]
_ROLE_FEATURES = {"tool": "tool_results", "developer": "developer_message", "system": "late_system_message"}
_OPENING_KINDS = ("system", "developer", "user", "additional_tools")
_TEXT_TYPES = frozenset({"text", "input_text", "output_text", "reasoning_text", "summary_text"})
_MEDIA_TYPES = frozenset(
    {"image", "image_url", "input_image", "image_pil", "image_embeds", "computer_screenshot", "document", "file"}
    | {"image_generation_call"}
    | {"input_file", "audio", "audio_url", "input_audio", "audio_embeds", "video", "video_url", "input_video"}
)
_PART_FEATURES = {
    **dict.fromkeys(("tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("tool_result", "function_call_output"), "tool_results"),
    **dict.fromkeys(("thinking", "redacted_thinking", "reasoning"), "reasoning_content"),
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
    reader = _Reader(body)
    try:
        if api.is_chat:
            reader.chat(api, body)
        elif isinstance(text := body.get(api.text_key or ""), str):
            for key in filter(body.get, api.media_keys):
                reader.media(body[key])
            reader.cut_text(text, 0)
    except (TypeError, LookupError, AttributeError, RecursionError):
        return None
    return reader.content(body.get("prompt_cache_key"))


class _Reader:
    """Collects the hash and the size of each part."""

    __slots__ = ("_body", "_features", "_hashes", "_media", "_opening", "_room", "_sizes")

    def __init__(self, body: Body) -> None:
        self._body = body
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
        if self._features:
            self._settings(body)
        if tools := body.get("tools"):
            self._tools(tools)
        items_key, *system_keys = CHAT_KEYS.get(api.route, ("messages",))
        for key in filter(body.get, system_keys):
            self._messages([{"role": "system", "content": body[key]}])
        items = body.get(items_key) or []
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items[:MAX_PARTS]
        for count, item in enumerate(items):
            if (item.get("role") or item.get("type")) not in _OPENING_KINDS:
                self._opening = len(self._hashes)
                self._note("assistant_message")
                self._messages(items[count:])
                break
            self._messages([item])

    def cut_text(self, text: str, seed: int) -> None:
        """For a text before the first reply."""
        if text.startswith(BILLING_HEADER):
            text = text.partition("\n")[2]
        if not (data := memoryview(text.encode("utf-8", "surrogatepass"))):
            return
        cuts = max(min(bisect_left(_CUT_STARTS, len(data)) - 1, MAX_PARTS - len(self._hashes)), 0)
        rest = data[_CUT_STARTS[cuts] :]
        self._hashes += map(xxh3_64_digest, [*map(data.__getitem__, _CUTS[:cuts]), rest], repeat(seed))
        self._sizes += [*_CUT_SIZES[:cuts], len(rest) + FRAME_BYTES]

    def media(self, value: object) -> None:
        self._media.append(len(self._hashes))
        self._hashes.append(media_hash(value, self._body, _as_bytes))
        self._sizes.append(MEDIA_TOKENS * BYTES_PER_TOKEN)

    def _whole(self, value: object) -> None:
        data = _as_bytes(value)
        self._hashes.append(xxh3_64_digest(data))
        self._sizes.append(len(data))

    def _note(self, feature: str) -> None:
        self._features.setdefault(feature, len(self._hashes))

    def _settings(self, body: Body) -> None:
        """Those that templates write near the start. Most read `enable_thinking` only to open the reply."""
        kwargs = body.get("chat_template_kwargs") or {}
        if shown := sorted((name, value) for name, value in kwargs.items() if name != "enable_thinking"):
            self._whole(shown)
        if documents := body.get("documents"):
            self._whole(documents)

    def _tools(self, tools: list[dict[str, Any]]) -> None:
        self._note("tools")
        shown, deferred = [], []
        for tool in tools[:MAX_PARTS]:
            if (kind := tool.get("type")) not in ("function", None):
                self._note(_TOOL_FEATURES.get(kind, "other_tools"))
            if tool.get("defer_loading"):
                self._note("deferred_tools")
                deferred.append(tool)
            else:
                shown.append(without_cache_control(tool) if "cache_control" in tool else tool)
        self._whole(shown)
        if deferred:
            # Clients add these as the model finds them, which starts no new conversation. Most templates show them.
            self._sizes[-1] += len(_as_bytes(deferred))

    def _messages(self, items: list[dict[str, Any]]) -> None:
        """Takes runs of them, since calls for each message are most of what a long chat costs."""
        features, hashes = self._features, self._hashes
        roleless: list[Any] = []
        for item in items:
            if (role := item.get("role")) is None:
                roleless.append(item)
                continue
            if roleless:
                self._parts(roleless, 0)
                roleless = []
            if role in _ROLE_FEATURES:
                early_system = role == "system" and self._opening is None
                features.setdefault("system_message" if early_system else _ROLE_FEATURES[role], len(hashes))
            if len(item) == 2 and (content := item.get("content")):
                self._content(content, _SEEDS.get(role, 0))
                continue
            if thought := item.get("reasoning_content") or item.get("reasoning"):
                features.setdefault("reasoning_content", len(hashes))
                self._whole(thought)
            self._content(item.get("content"), _SEEDS.get(role, 0))
            if calls := item.get("tool_calls"):
                features.setdefault("tool_calls", len(hashes))
                self._whole(calls)
        if roleless:
            self._parts(roleless, 0)

    def _content(self, content: Any, seed: int) -> None:
        if type(content) is str:
            if self._opening is None:
                self.cut_text(content, seed)
            elif content:
                try:
                    data = content.encode()
                except UnicodeEncodeError:
                    data = _as_bytes(content)
                self._hashes.append(xxh3_64_digest(data, seed))
                self._sizes.append(len(data) + FRAME_BYTES)
        elif type(content) is list:
            if (length := len(content)) > self._room:
                content = content[: (length := self._room)]
            self._room -= length
            if length > 1 and "content_parts" not in self._features:
                self._note("content_parts")
            self._parts(content, seed)
        elif type(content) is dict:
            self._parts([content], seed)
        elif content is not None:
            self._whole(content)

    def _parts(self, parts: list[Any], seed: int) -> None:
        features = self._features
        for part in parts:
            if type(part) is not dict:
                self._content(part, seed)
            elif (kind := part.get("type", "")) in _TEXT_TYPES:
                self._content(part.get("text"), seed)
            elif kind in _MEDIA_TYPES or "image_url" in part:
                self.media(part)
            else:
                if (feature := _PART_FEATURES.get(kind, "other_content")) not in features:
                    self._note(feature)
                if feature == "reasoning_content":
                    # Signatures and encrypted reasoning are not in the prompt, and can be longer than all that is.
                    self._content(part.get("thinking") or part.get("content") or part.get("summary"), seed)
                elif inner := part.get("content") or part.get("output"):
                    self._content(inner, _TOOL_SEED)
                else:
                    self._whole(without_cache_control(part) if "cache_control" in part else part)


def _as_bytes(value: object) -> bytes:
    try:
        return _pack(value)
    except (UnicodeEncodeError, OverflowError):
        # JSON allows half of a surrogate pair, and integers of any size.
        return ascii(value).encode()
