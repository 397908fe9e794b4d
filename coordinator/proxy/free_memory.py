"""Gives the system back the memory that large requests have used.

By itself glibc returns only the end of its heap, and one cached piece of a prompt above a freed body keeps all of it.
"""

import ctypes
import math
from collections.abc import Callable

RETURN_SECONDS = 5.0
KEPT_BYTES = 8 << 20


class FreeMemory:
    """Returns the heap's free pages every few seconds. With another C library it does nothing."""

    def __init__(self) -> None:
        self._trim: Callable[[ctypes.c_size_t], int] | None = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._due = -math.inf

    def tick(self, now: float) -> None:
        if self._trim is not None and now >= self._due:
            self._due = now + RETURN_SECONDS
            self._trim(ctypes.c_size_t(KEPT_BYTES))
