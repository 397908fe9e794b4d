"""The timed back end's tokenizer. Tokenizing a long chat anew each turn would cost more than all else that it does."""

from array import array
from functools import lru_cache
from itertools import pairwise

from engine_adapters.chat.files import ModelFiles
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.chat.splitting import Splitter, safe_splitter
from engine_adapters.chat.template import ContentFormat
from engine_adapters.chat.tools import Json

LONG_CHARS = 4096
TURNS = 1024
MAX_TURN_CHARS = 256 << 10


class TurnCachingRenderer(ChatRenderer):
    """A chat renderer that remembers the token ids of recent turns."""

    def __init__(
        self, files: ModelFiles, template: str | None, default_options: Json, content_format: ContentFormat
    ) -> None:
        super().__init__(files, template, default_options, content_format)
        encode = super().segment_ids
        self._remembered = lru_cache(TURNS)(lambda text: array("I", encode(text)))
        # A marker in escaped text is no token, so such a model's text stays whole.
        self._splitter = Splitter(()) if self._escapes else safe_splitter(self.tokenizer, self.markers)

    def segment_ids(self, segment: str) -> list[int]:
        if len(segment) < LONG_CHARS:
            return super().segment_ids(segment)
        cuts = [0]
        while (cut := self._splitter.next_marker(segment, cuts[-1] + 1, len(segment))) is not None:
            cuts.append(cut)
        ids: list[int] = []
        for start, end in pairwise([*cuts, len(segment)]):
            encode = self._remembered if end - start <= MAX_TURN_CHARS and len(cuts) > 1 else super().segment_ids
            ids += encode(segment[start:end])
        return ids
