"""Decodes the arguments of a chat's tool calls. They are JSON inside a string, which no limit on the body sees."""

import json
from typing import Any

import msgspec

from engine_adapters.chat.errors import RenderError

MAX_CALL_CHARS = 1 << 20
"""More than a model writes in one reply."""
FREE_CHARS = 64 << 10
"""So much of a chat's arguments is decoded without counting its values, which keeps an ordinary turn cheap."""
FREE_VALUES = 1 << 14
CHARS_PER_VALUE = 24

_decode = msgspec.json.Decoder(float_hook=float).decode


class ArgumentReader:
    """Holds the calls of one chat together to a number of values that is in proportion to their length."""

    __slots__ = ("_chars", "_values")

    def __init__(self) -> None:
        self._chars = self._values = 0

    def decode(self, text: str) -> Any:
        """None if it is not JSON. Raises RenderError past a limit."""
        self._chars += len(text)
        if self._chars > FREE_CHARS:
            self._count(text)
        try:
            try:
                return _decode(text)
            except ValueError:
                # The engines decode with the standard library, which is slower but also takes NaN and lone surrogates.
                return json.loads(text)
        except ValueError:
            return None

    def _count(self, text: str) -> None:
        if len(text) > MAX_CALL_CHARS:
            raise RenderError(f"a tool call's arguments have more than {MAX_CALL_CHARS} characters")
        if (values := _marks(text)) > len(text) // CHARS_PER_VALUE:
            # They may be in a string, such as a file that the call writes.
            stretches = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * FREE_VALUES)
            values = _marks("".join(stretches[::2]))
        self._values += values
        if self._values > (limit := FREE_VALUES + self._chars // CHARS_PER_VALUE):
            raise RenderError(f"the tool calls' arguments have more than {limit} values, the limit for their length")


def _marks(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")
