"""A model whose next token is a function of all the ids before it, so any slip in a continuation changes the text."""

import functools
import zlib
from array import array

from engine_adapters.chat.renderer import ChatRenderer

_WORDS = """the of and river stone light north water green field house small wind fire road star tree bird rain
snow hill boat door hand book time gold salt moon café é à " \\ {"""


class Model:
    def __init__(self, tokenizer):
        self.renderer = ChatRenderer.load(tokenizer)
        encoded = {f" {word}": self.renderer.encode_text(f" {word}", False) for word in _WORDS.split()}
        # Single tokens with a leading space: the output then tokenizes back to the ids that made it.
        self._vocabulary = [(ids[0], text) for text, ids in encoded.items() if len(ids) == 1]

    def tokens(self, ids):
        """Yields (id, text) for ever."""
        state = zlib.crc32(array("I", ids).tobytes())
        while True:
            token = self._vocabulary[state % len(self._vocabulary)]
            yield token
            state = zlib.crc32(array("I", token[:1]).tobytes(), state)


@functools.cache
def load_model(tokenizer):
    return Model(tokenizer)
