"""Keeps one tenant's names for its images from another's.

vLLM caches an image under the `uuid` that a client gives it, whatever the request's salt. Two tenants that chose the
same `uuid` would be answered about the same image.
"""

import asyncio
import hashlib
import json
from typing import Any

import msgspec

from coordinator.routing.body import JsonBody
from coordinator.routing.request import RouteRequest

_ITEM_LISTS = ("messages", "input")
_PART_LISTS = ("content", "output")
_INLINE_BYTES = 16 << 10
_in_pieces = json.JSONEncoder(separators=(",", ":")).iterencode
"""Encoding in one step would hold the GIL for all of it."""


class _SaltedBody(JsonBody):
    """One whose names have been salted, and must not be again on a retry."""

    __slots__ = ()


async def salt_media_names(request: RouteRequest) -> None:
    """For a request whose content has been read. It changes the body only if the request's key has a salt."""
    salt, body = request.edits.get("cache_salt"), request.body
    if not salt or not request.api.is_chat or (request.content is not None and not request.content.media):
        return
    if len(body.raw) <= _INLINE_BYTES:
        request.body = _with_salted_names(body, salt)
    else:
        request.body = await asyncio.to_thread(_with_salted_names, body, salt)


def _with_salted_names(body: JsonBody, salt: str) -> JsonBody:
    """The body with each part's `uuid` replaced by a digest of it and the salt; the same object if it has none."""
    changed = {}
    for key in _ITEM_LISTS:
        if type(items := body.fields.get(key)) is list and any(map(_lists_with_names, items)):
            changed[key] = [_salted_item(item, salt) for item in items]
    if not changed or not body.is_whole or isinstance(body, _SaltedBody):
        return body
    written = {key: msgspec.Raw(b"".join(map(str.encode, _in_pieces(items)))) for key, items in changed.items()}
    salted = _SaltedBody(body.edited(written), body.fields | changed)
    salted.values, salted.bytes_outside_strings = body.values, body.bytes_outside_strings
    return salted


def _lists_with_names(item: Any) -> list[str]:
    if type(item) is not dict:
        return []
    return [key for key in _PART_LISTS if type(item.get(key)) is list and any(map(_is_named, item[key]))]


def _is_named(part: Any) -> bool:
    return type(part) is dict and type(part.get("uuid")) is str


def _salted_item(item: Any, salt: str) -> Any:
    for key in _lists_with_names(item):
        item = item | {key: [_salted_part(part, salt) if _is_named(part) else part for part in item[key]]}
    return item


def _salted_part(part: dict[str, Any], salt: str) -> dict[str, Any]:
    named = f"{salt}\0uuid\0{part['uuid']}".encode("utf-8", "surrogatepass")
    return part | {"uuid": hashlib.sha256(named).hexdigest()}
