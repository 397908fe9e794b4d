"""Keeps one tenant's names for its images from another's.

vLLM caches an image under the `uuid` that a client gives it, whatever the request's salt. Two tenants that chose the
same `uuid` would be answered about the same image.
"""

import asyncio
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from coordinator.core.errors import RoutingError
from coordinator.routing.body import SMALL_BYTES, JsonBody
from coordinator.routing.dense_members import Unbuilt
from coordinator.routing.json_outline import too_large
from coordinator.routing.request import RouteRequest

_CHAT_KEYS = ("messages", "input")
_OTHER_KEYS = (*_CHAT_KEYS, "query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2")
"""Embeddings and scores take images too. Each of these holds an item, a list of items, or a batch of such lists."""
_PART_LISTS = ("content", "output")
_INLINE_VALUES = 4096
_SEARCHED_AT_ONCE_BYTES = 256 << 10
_uuid_key = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"').search
_LONGEST_KEY_BYTES = len(rb'"\u0075\u0075\u0069\u0064"')


async def salt_media_names(request: RouteRequest) -> None:
    """If the request's key has a salt, replaces each `uuid` by a digest of it and the salt. Raises RoutingError."""
    salt, body = request.edits.get("cache_salt"), request.body
    if not salt or request.has_salted_names or (request.api.generates and not request.api.is_chat):
        return
    keys = [key for key in (_CHAT_KEYS if request.api.is_chat else _OTHER_KEYS) if key in body.fields]
    if len(body.raw) <= SMALL_BYTES:
        request.body = _with_salted_names(body, keys, salt)
    elif body.values > _INLINE_VALUES or any(_has_names(body.fields[key]) for key in keys):
        request.body = await asyncio.to_thread(_with_salted_names, body, keys, salt)
    request.has_salted_names = True


def _with_salted_names(body: JsonBody, keys: list[str], salt: str) -> JsonBody:
    changed = {}
    for key in keys:
        if _has_names(value := body.fields[key]):
            if isinstance(value, Unbuilt):
                raise too_large(f'too many strings, lists and objects in "{key}" for its "uuid"s to be given this salt')
            changed[key] = _salted(value, salt)
    return body.with_fields(changed) if changed else body


def _has_names(value: Any) -> bool:
    if isinstance(value, Unbuilt):
        # A search holds the GIL until it ends.
        starts, size = range(0, len(value.text), _SEARCHED_AT_ONCE_BYTES), _SEARCHED_AT_ONCE_BYTES + _LONGEST_KEY_BYTES
        return any(_uuid_key(value.text, start, start + size) for start in starts)
    for item in _items(value):
        for key in _PART_LISTS:
            if type(parts := item.get(key)) is list and any(map(_is_named, parts)):
                return True
    return False


def _items(value: Any) -> Iterator[dict[str, Any]]:
    for entry in value if type(value) is list else [value]:
        if type(entry) is dict:
            yield entry
        elif _is_chat_of_batch(entry):
            yield from (item for item in entry if type(item) is dict)


def _is_chat_of_batch(entry: Any) -> bool:
    """As opposed to a list of token ids, which is not searched."""
    return type(entry) is list and bool(entry) and type(entry[0]) is dict


def _is_named(part: Any) -> bool:
    return type(part) is dict and part.get("uuid") is not None


def _salted(value: Any, salt: str) -> Any:
    """A copy of an item, or of lists of them."""
    if type(value) is list:
        return [_salted(each, salt) if type(each) is dict or _is_chat_of_batch(each) else each for each in value]
    for key in _PART_LISTS:
        if type(parts := value.get(key)) is list and any(map(_is_named, parts)):
            value = value | {key: [_salted_part(part, salt) if _is_named(part) else part for part in parts]}
    return value


def _salted_part(part: dict[str, Any], salt: str) -> dict[str, Any]:
    """vLLM takes a number for its digits."""
    if type(name := part["uuid"]) not in (str, int):
        raise RoutingError("invalid_request", 'the "uuid" of an image, sound or video must be a string')
    return part | {"uuid": hashlib.sha256(f"{salt}\0uuid\0{name}".encode("utf-8", "surrogatepass")).hexdigest()}
