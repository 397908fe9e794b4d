"""A request's JSON body: parsed once for routing, and forwarded as the client wrote it."""

import codecs
import io
import json
import re
from collections.abc import Generator
from itertools import pairwise
from typing import Any, TypeVar

import msgspec

from coordinator.config.schema import Listen
from coordinator.routing.json_decoding import LENIENT_BYTES, StepDecoder, decode
from coordinator.routing.json_outline import VALUES_PER_ITEM, find_outline, invalid_json, not_an_object
from coordinator.routing.json_quick_check import values_if_mostly_text
from engine_adapters.apis.fields import REMOVE, Edits

Result = TypeVar("Result")
Members = dict[str | int, bytes | memoryview]
"""Each `"key": value` by its key, or by its offset if the key is longer than any that we edit."""

SMALL_BYTES = 16 << 10
"""However a body of this size is written, it is parsed in about a millisecond."""

_DEFAULT_MAX_VALUES = Listen().max_json_values
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encoder = json.JSONEncoder(separators=(",", ":"), default=lambda unbuilt: decode(bytes(unbuilt)))
_short_key = re.compile(rb'"(?:[^"\\]|\\.){0,256}+"').match


class JsonBody:
    """A body's bytes, with its parsed top-level fields."""

    __slots__ = ("_member_bounds", "_members", "_text", "bytes_outside_strings", "fields", "is_whole", "raw", "values")

    def __init__(self, raw: bytes, fields: dict[str, Any]) -> None:
        self.raw = raw
        self.fields = fields
        self.values = 0
        """How many values it holds at all depths; 0 for a small body, where they are not counted."""
        self.bytes_outside_strings = 0
        """0 also where they are too few to matter."""
        self.is_whole = True
        """False if a value was too costly to build, and stands in `fields` as `msgspec.Raw` or `Unbuilt`."""
        self._text = raw
        """In UTF-8, with no byte order mark."""
        self._member_bounds: list[int] | None = None
        self._members: Members | None = None

    @classmethod
    def parse(cls, raw: bytes, max_depth: int, max_values: int = _DEFAULT_MAX_VALUES) -> "JsonBody":
        """Raises RoutingError."""
        return _finish(cls.parse_in_steps(raw, max_depth, max_values))

    @classmethod
    def parse_in_steps(cls, raw: bytes, max_depth: int, max_values: int) -> Generator[None, None, "JsonBody"]:
        """As `parse`, yielding every few milliseconds."""
        text = _as_utf8(raw)
        is_small = len(text) <= min(SMALL_BYTES, max_values // VALUES_PER_ITEM) and _openings(text) <= max_depth
        if (values := 0 if is_small else values_if_mostly_text(text, max_depth, max_values)) is not None:
            if not isinstance(fields := decode(text), dict):
                raise not_an_object()
            body = cls(raw, fields)
            body.values = values
        else:
            outline = yield from find_outline(text, max_depth, max_values)
            decoder = StepDecoder(text, outline)
            body = cls(raw, (yield from decoder.steps()))
            body.is_whole, body.bytes_outside_strings = decoder.is_whole, outline.bytes_outside_strings
            body.values, body._member_bounds = outline.values, outline.member_bounds
        body._text = text
        return body

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "JsonBody":
        return cls(_encode(fields), fields)

    @classmethod
    def of_members(cls, fields: dict[str, Any]) -> "JsonBody":
        """As `of`, where a value may be `msgspec.Raw`. Editing it later parses nothing."""
        members: Members = {key: _member(key, value) for key, value in fields.items()}
        body = cls(_joined(members), fields)
        body._members = members
        return body

    def with_fields(self, changed: dict[str, Any]) -> "JsonBody":
        """A body in which these top-level values are written anew, in short steps that suit a thread."""
        members = self._split_members() | {key: _member_in_pieces(key, value) for key, value in changed.items()}
        body = JsonBody(_joined(members), self.fields | changed)
        body.values, body.bytes_outside_strings, body.is_whole = self.values, self.bytes_outside_strings, self.is_whole
        body._members = members
        return body

    def edited(self, edits: Edits) -> bytes:
        """Sets or removes top-level keys. All other values keep their bytes and their order."""
        if not edits:
            return self.raw
        if self.fields and self.fields.keys().isdisjoint(edits):
            added = [b"," + _member(key, value) for key, value in edits.items() if value is not REMOVE]
            return b"".join([memoryview(self._text)[: self._text.rindex(b"}")], *added, b"}"])
        if self._members is None:
            self._members = self._split_members()
        members = dict(self._members)
        for key, value in edits.items():
            if value is REMOVE:
                members.pop(key, None)
            else:
                members[key] = _member(key, value)
        return _joined(members)

    def _split_members(self) -> Members:
        """Of repeated keys the last counts, as it does for the engine."""
        text, bounds = self._text, self._member_bounds
        if bounds is None:
            try:
                return {key: _member(key, value) for key, value in _split(text).items()}
            except (msgspec.DecodeError, UnicodeDecodeError):
                bounds = _finish(find_outline(text, len(text), len(text) * VALUES_PER_ITEM)).member_bounds
        members: Members = {}
        for before, end in pairwise(bounds):
            if (start := text.find(b'"', before, end)) >= 0:
                key = _short_key(text, start)
                members[decode(key[0]) if key else start] = memoryview(text)[start:end]
        return members


def _finish(steps: Generator[None, None, Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: Result = end.value
        return result


def _openings(text: bytes) -> int:
    """`replace` finds a byte with memchr, which is several times as fast as `count`."""
    return len(text) - len(text.replace(b"[", b"").replace(b"{", b""))


def _as_utf8(raw: bytes) -> bytes:
    """The engines parse with the standard library, which also takes a byte order mark, UTF-16 and UTF-32."""
    encoding = json.detect_encoding(raw)
    if encoding.startswith("utf-8"):
        return raw.removeprefix(codecs.BOM_UTF8)
    if len(raw) > LENIENT_BYTES:
        raise invalid_json(f"over {LENIENT_BYTES} bytes, it must be in UTF-8")
    try:
        return raw.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise invalid_json(str(error)) from None


def _joined(members: Members) -> bytes:
    """With one copy, since a body can be 64 MiB."""
    parts = [part for member in members.values() for part in (b",", member)]
    return b"".join([b"{", *parts[1:], b"}"])


def _member(key: str, value: Any) -> bytes:
    return b"%b:%b" % (_encode(key), _encode(value))


def _member_in_pieces(key: str, value: Any) -> bytes:
    """Encoding in one step would hold the GIL for all of it. A `msgspec.Raw` at any depth keeps its bytes."""
    raw: list[msgspec.Raw] = []
    written = io.BytesIO()
    written.write(_encode(key) + b":")
    # The piece that follows a call of `default` is the "null" for its result.
    for piece in json.JSONEncoder(separators=(",", ":"), default=raw.append).iterencode(value):
        written.write(raw.pop() if raw else piece.encode())
    return written.getvalue()


def _encode(value: Any) -> bytes:
    return bytes(value) if isinstance(value, msgspec.Raw) else _encoder.encode(value).encode()
