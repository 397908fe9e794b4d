"""Which part of a request a place in its rendered text came from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_LABEL_KEYS = frozenset({"role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "status", "signature"})
_EDGE_CHARS = 48
_TOOL_CLOSING_CHARS = 32


class Origin(NamedTuple):
    """The message of a request, or its other part, from which some rendered text came."""

    message_index: int | None
    role: str


def origin_of(body: dict[str, Any], text: str, at: int) -> Origin:
    """Parts are found by their own strings, so this works under any template. Framing counts for the next part."""
    spans = list(_message_spans(body, text))
    tool_spans = [span for tool in body.get("tools") or () if (span := _tool_span(tool, text))]
    if tool_spans:
        start, end = min(start for start, _ in tool_spans), max(end for _, end in tool_spans)
        spans.append((start, end + _TOOL_CLOSING_CHARS, Origin(None, "tools")))
    if not spans:
        return Origin(None, "prompt")
    inside = [span for span in spans if span[0] <= at <= span[1]]
    ahead = [span for span in spans if span[0] > at]
    return max(inside, key=_start)[2] if inside else min(ahead, key=_start, default=max(spans, key=_start))[2]


def _start(span: tuple[int, int, Origin]) -> int:
    return span[0]


def _message_spans(body: dict[str, Any], text: str) -> Iterator[tuple[int, int, Origin]]:
    items = body.get("messages") or body.get("input") or []
    parts = [(Origin(None, "system"), body.get("system") or body.get("instructions"))]
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        role = item.get("role") or ("tool" if item.get("type") == "function_call_output" else "assistant")
        parts.append((Origin(index, str(role)), item))
    cursor = 0
    for origin, part in parts:
        # Some dialects move system messages to the front.
        movable = origin.role in ("system", "developer")
        if span := _span(part, text, cursor) or (_span(part, text, 0) if movable else None):
            cursor = max(cursor, span[1])
            yield *span, origin


def _tool_span(tool: dict[str, Any], text: str) -> tuple[int, int] | None:
    name = tool.get("function", tool).get("name")
    if not isinstance(name, str):
        return None
    # A system prompt may mention a tool too, but seldom in quotes.
    start = text.find(f'"{name}"')
    start = start if start >= 0 else text.find(name)
    if start < 0:
        return None
    reach = start + 2 * len(str(tool))
    return _span(tool, text[:reach], start) or (start, start + len(name))


def _span(part: Any, text: str, cursor: int) -> tuple[int, int] | None:
    found = []
    for string in _strings(part):
        if (start := text.find(string[:_EDGE_CHARS], cursor)) >= 0:
            found.append((start, start + len(string)))
    return (min(start for start, _ in found), max(end for _, end in found)) if found else None


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if value.strip():
            yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _LABEL_KEYS:
                yield from _strings(item)
