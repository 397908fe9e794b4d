"""The timed back end's tokenizer. Tokenizing a long chat anew each turn would cost more than all else that it does."""

import re
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

from engine_adapters.chat.renderer import ChatRenderer

LONG_CHARS = 4096
TURNS = 1024
MAX_TURN_CHARS = 256 << 10


class TurnCachingRenderer(ChatRenderer):
    def segment_ids(self, segment: str) -> list[int]:
        if len(segment) < LONG_CHARS or self._before_marker is None:
            return super().segment_ids(segment)
        ids: list[int] = []
        cuts = [0, *(found.start() for found in self._before_marker.finditer(segment)), len(segment)]
        for start, end in pairwise(cuts):
            encode = self._remembered if end - start <= MAX_TURN_CHARS and len(cuts) > 2 else super().segment_ids
            ids += encode(segment[start:end])
        return ids

    @cached_property
    def _remembered(self) -> Callable[[str], Sequence[int]]:
        encode = super().segment_ids
        return lru_cache(TURNS)(lambda text: array("I", encode(text)))

    @cached_property
    def _before_marker(self) -> re.Pattern[str] | None:
        """A tokenizer itself cuts text at these, so the parts give the ids of the whole."""
        added = self.tokenizer.get_added_tokens_decoder().values()
        if self._escapes or any(token.lstrip or token.single_word or token.normalized for token in added):
            return None
        return re.compile("|".join(map(re.escape, self.markers))) if self.markers else None
