"""Reads values out of an engine's JSON or labels. A value of the wrong shape counts as not told."""

import json
import math
from typing import Any

from engine_adapters.discovery.addresses import Endpoint

MAX_JSON_BYTES = 16 << 20
MAX_JSON_VALUES = 1 << 20
"""A larger document would hold the supervisor's event loop for seconds, and take a gigabyte."""


def section(value: Any) -> dict[str, Any]:
    """Launch arguments can hold JSON inside a string."""
    if isinstance(value, str | bytes):
        if _is_too_large(value):
            return {}
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


def _is_too_large(document: str | bytes) -> bool:
    if len(document) > MAX_JSON_BYTES:
        return True
    marks = document.encode(errors="replace") if isinstance(document, str) else document
    return sum(map(marks.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES


def sections(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: Any) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= 4096 and value.isprintable() else None


def number(value: Any) -> float | None:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def whole(value: Any, least: int = 1, most: int = 1 << 48) -> int | None:
    result = number(value)
    return int(result) if result is not None and least <= result <= most else None


def flag(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).lower())


def endpoint(value: Any) -> Endpoint | None:
    return Endpoint.parse(value) if isinstance(value, str) else None
