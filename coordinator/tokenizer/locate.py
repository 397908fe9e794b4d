"""Which part of a request a place in its rendered text came from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_LABEL_KEYS = frozenset({"role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "status", "signature"})
_EDGE_CHARS = 48
_TOOL_CLOSING_CHARS = 32
_ROLES = ("system", "developer", "user", "assistant", "tool")
"""A client may send any text as a role, and an origin ends up in logs and labels."""
_MOST_SEARCHED_CHARS = 64 << 20


class Origin(NamedTuple):
    """The message of a request, or its other part, from which some rendered text came."""

    message_index: int | None
    role: str


class _Search:
    """Finds strings in one text, up to a total cost: a body may have many strings that its template leaves out."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.chars_left = _MOST_SEARCHED_CHARS

    def find(self, string: str, start: int = 0, end: int | None = None) -> int:
        if self.chars_left < 0:
            return -1
        found = self._text.find(string, start, end)
        self.chars_left -= max((found if found >= 0 else end or len(self._text)) - start, 0)
        return found


def origin_of(body: dict[str, Any], rendered_text: str, at: int) -> Origin:
    """Parts are found by their own strings, so this works under any template. Framing counts for the next part."""
    text = _Search(rendered_text)
    spans = list(_message_spans(body, text, at))
    tool_spans = [span for tool in body.get("tools") or () if (span := _tool_span(tool, text))]
    if text.chars_left < 0:
        return Origin(None, "unknown")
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


def _message_spans(body: dict[str, Any], text: _Search, at: int) -> Iterator[tuple[int, int, Origin]]:
    items = body.get("messages") or body.get("input") or []
    parts = [(Origin(None, "system"), body.get("system") or body.get("instructions"))]
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        role = item.get("role") or ("tool" if item.get("type") == "function_call_output" else "assistant")
        parts.append((Origin(index, role if role in _ROLES else "unknown"), item))
    cursor, is_past = 0, False
    for origin, part in parts:
        # Some dialects move system messages to the front.
        movable = origin.role in ("system", "developer")
        if is_past and not movable:
            continue
        if span := _span(part, text, cursor) or (_span(part, text, 0) if movable else None):
            cursor, is_past = max(cursor, span[1]), is_past or span[0] > at
            yield *span, origin


def _tool_span(tool: dict[str, Any], text: _Search) -> tuple[int, int] | None:
    name = tool.get("function", tool).get("name")
    if not isinstance(name, str):
        return None
    # A system prompt may mention a tool too, but seldom in quotes.
    start = text.find(f'"{name}"')
    start = start if start >= 0 else text.find(name)
    if start < 0:
        return None
    reach = start + 2 * len(str(tool))
    return _span(tool, text, start, reach) or (start, start + len(name))


def _span(part: Any, text: _Search, cursor: int, end: int | None = None) -> tuple[int, int] | None:
    found = []
    for string in _strings(part):
        if (start := text.find(string[:_EDGE_CHARS], cursor, end)) >= 0:
            found.append((start, start + len(string)))
    return (min(first for first, _ in found), max(last for _, last in found)) if found else None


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
