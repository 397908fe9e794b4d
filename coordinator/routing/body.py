"""A request's JSON body: parsed once for routing, and forwarded as the client wrote it."""

import json
import re
from typing import Any

import msgspec

from coordinator.core.errors import RoutingError
from engine_adapters.handoff import REMOVE, Edits

_decode = msgspec.json.Decoder().decode
_scan = json.JSONDecoder().raw_decode
_punctuation = re.compile(r"[ \t\r\n{:,]*?(?=[\"}])")
_before_value = re.compile(r"[ \t\r\n]*:[ \t\r\n]*")
_CONTAINERS = frozenset({dict, list})


class JsonBody:
    """A body's bytes, with its parsed top-level fields."""

    __slots__ = ("_members", "fields", "raw")

    def __init__(self, raw: bytes, fields: dict[str, Any]) -> None:
        self.raw = raw
        self.fields = fields
        self._members: dict[str, bytes] | None = None

    @classmethod
    def parse(cls, raw: bytes, max_depth: int) -> "JsonBody":
        too_deep = False
        try:
            try:
                fields = _decode(raw)
            except (msgspec.DecodeError, UnicodeDecodeError):
                # The engines parse with the standard library, which also takes a BOM, NaN and lone surrogates.
                fields = json.loads(raw)
        except RecursionError:
            too_deep = True
        except ValueError as error:
            raise RoutingError("invalid_json", f"the body is not valid JSON: {error}") from None
        if too_deep or _deeper_than(fields, max_depth):
            raise RoutingError("json_too_deep", f"the body is nested more than {max_depth} levels deep")
        if not isinstance(fields, dict):
            raise RoutingError("invalid_json", "the body must be a JSON object")
        return cls(raw, fields)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "JsonBody":
        return cls(_encode(fields), fields)

    @classmethod
    def of_members(cls, fields: dict[str, Any]) -> "JsonBody":
        """As `of`, where a value may be `msgspec.Raw`. Editing it later parses nothing."""
        members = {key: _member(key, value) for key, value in fields.items()}
        body = cls(b"{%b}" % b",".join(members.values()), fields)
        body._members = members
        return body

    def edited(self, edits: Edits) -> bytes:
        """Sets or removes top-level keys. All other members keep their bytes and their order."""
        if not edits:
            return self.raw
        if self._members is None:
            self._members = _split_members(self.raw)
        members = dict(self._members)
        for key, value in edits.items():
            if value is REMOVE:
                members.pop(key, None)
            else:
                members[key] = _member(key, value)
        return b"{%b}" % b",".join(members.values())


def _member(key: str, value: Any) -> bytes:
    return b"%b:%b" % (_encode(key), _encode(value))


def _encode(value: Any) -> bytes:
    return bytes(value) if isinstance(value, msgspec.Raw) else json.dumps(value, separators=(",", ":")).encode()


def _split_members(raw: bytes) -> dict[str, bytes]:
    """Each `"key": value` of a valid JSON object. Of repeated keys the last counts, as it does for the engine."""
    text = raw.decode(json.detect_encoding(raw), "surrogatepass")
    members = {}
    end = 0
    while text[start := _skip(_punctuation, text, end)] != "}":
        key, end = _scan(text, start)
        _, end = _scan(text, _skip(_before_value, text, end))
        members[key] = text[start:end].encode("utf-8", "surrogatepass")
    return members


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    assert found is not None, "the body was parsed before"
    return found.end()


def _deeper_than(value: Any, max_depth: int) -> bool:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(max_depth):
        if not level:
            return False
        children = (item.values() if type(item) is dict else item for item in level)
        # The first test runs at C speed, which matters for a prompt of a million ids.
        level = [
            child
            for items in children
            if not _CONTAINERS.isdisjoint(map(type, items))
            for child in items
            if type(child) in _CONTAINERS
        ]
    return bool(level)
