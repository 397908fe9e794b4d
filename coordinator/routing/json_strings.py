"""Decodes one long JSON string a part at a time."""

from collections.abc import Callable, Generator

MAX_TEXT_BYTES = 16 << 20
"""Of one text in memory, so that copying it is quick."""
WIDE_CHAR_BYTES = 4
"""What each character of a Python string takes once any of them is an emoji."""
PART_BYTES = 512 << 10

_ESCAPE_BYTES = len(rb"\u0000")


def text_bytes(chars: int, is_ascii: bool) -> int:
    """The most that such a text takes in memory."""
    return chars if is_ascii else chars * WIDE_CHAR_BYTES


def decode_string(
    content: memoryview, decode: Callable[[bytes, int], str], offset: int
) -> Generator[None, None, str | None]:
    """For what stands between the quotes, at `offset` in its body. None if it may take more than MAX_TEXT_BYTES."""
    if len(content) > MAX_TEXT_BYTES:
        return None
    parts, start, chars, is_ascii = [], 0, 0, True
    while start < len(content):
        data = bytes(content[start : start + PART_BYTES])
        is_last = start + len(data) == len(content)
        if not is_last:
            data = data[: _whole_bytes(data)]
        part = decode(b'"%b"' % data, offset + start)
        if not is_last and "\ud800" <= part[-1] <= "\udbff" and data[-1:].isascii():
            # The other half of the pair may come next.
            part, data = part[:-1], data[:-_ESCAPE_BYTES]
        parts.append(part)
        start, chars, is_ascii = start + len(data), chars + len(part), is_ascii and part.isascii()
        if text_bytes(chars, is_ascii) > MAX_TEXT_BYTES:
            return None
        yield
    return "".join(parts)


def _whole_bytes(data: bytes) -> int:
    """How much of it is sure not to end inside an escape or a character."""
    if (end := data.rfind(b"\\", -_ESCAPE_BYTES) + 1) > 0:
        backslashes = end - len(data[:end].rstrip(b"\\"))
        return end - backslashes % 2
    return next((at for at in range(len(data) - 1, len(data) - 5, -1) if data[at] & 0xC0 != 0x80), len(data))
