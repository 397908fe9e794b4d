"""Hashes an image, sound or file by what makes it the same one to an engine."""

from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from engine_adapters.apis.fields import Body

_PROCESSOR_KEYS = ("mm_processor_kwargs", "media_io_kwargs")
"""Settings of a request that change what each of its images becomes."""
_PLAIN_KEYS = frozenset({"type", "image_url", "source", "url", "detail", "file_id", "uuid", "cache_control"})
_LONGEST_MEDIA_TYPE = 256


def media_hash(part: Any, body: Body, as_bytes: Callable[[object], bytes]) -> bytes:
    """An image has one hash in every API. A `uuid` stands for its image, as it does in vLLM's caches."""
    settings = [body.get(key) or None for key in _PROCESSOR_KEYS]
    seed = xxh3_64_intdigest(as_bytes(settings))
    if type(part) is not dict:
        return xxh3_64_digest(as_bytes(part), seed)
    if (name := part.get("uuid")) and type(name) is str:
        return xxh3_64_digest(as_bytes(["uuid", name]), seed)
    if (image := _plain_image(part)) is None:
        return xxh3_64_digest(as_bytes(without_cache_control(part)), seed)
    text, detail = image
    start = text.find(",", 0, _LONGEST_MEDIA_TYPE) + 1 if text.startswith("data:") else 0
    data = memoryview(text.encode("utf-8", "surrogatepass"))[start:]
    return xxh3_64_digest(data, xxh3_64_intdigest(as_bytes(detail or "auto"), seed))


def without_cache_control(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key != "cache_control"}


def _plain_image(part: dict[str, Any]) -> tuple[str, object] | None:
    """The URL or the base64, and the `detail`, of an image that has no other option."""
    if part.keys() <= _PLAIN_KEYS:
        match part:
            case {"image_url": {"url": str(url)} as inner} if inner.keys() <= _PLAIN_KEYS:
                return url, inner.get("detail")
            case {"image_url": str(url)}:
                return url, part.get("detail")
            case {"type": "image", "source": {"data": str(text)} | {"url": str(text)}}:
                return text, None
    return None
