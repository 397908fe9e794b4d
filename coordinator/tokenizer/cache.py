"""The pieces of recent prompts, bounded in bytes."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence

from coordinator.tokenizer.prompt import Piece

_PIECE_OVERHEAD_BYTES = 700
_HASH_LIST_OVERHEAD_BYTES = 80
_LARGEST_SHARE = 4
"""One prompt may take a quarter of the cache, so that a huge one does not push out all the others."""


class PieceCache:
    """The tokenized pieces of recent prompts, safe to share between threads.

    The least recently used go first, and a prompt loses its end before its start.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._pieces: OrderedDict[tuple[int, str], Piece] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: tuple[int, str]) -> Piece | None:
        return self._pieces.get(key)

    def keep(self, chain: Sequence[Piece]) -> None:
        room_bytes = self.limit_bytes // _LARGEST_SHARE
        kept = []
        for piece in chain:
            room_bytes -= piece.charged_bytes or _size_bytes(piece)
            if room_bytes < 0:
                break
            kept.append(piece)
        with self._lock:
            for piece in reversed(kept):
                if piece.charged_bytes:
                    self._pieces.move_to_end(piece.key)
                elif self._pieces.setdefault(piece.key, piece) is piece:
                    self._charge(piece)
            self._evict()

    def recount(self, pieces: Sequence[Piece]) -> None:
        """For pieces that have grown."""
        with self._lock:
            for piece in pieces:
                if piece.charged_bytes:
                    self._charge(piece)
            self._evict()

    def _charge(self, piece: Piece) -> None:
        size_bytes = _size_bytes(piece)
        self.used_bytes += size_bytes - piece.charged_bytes
        piece.charged_bytes = size_bytes

    def _evict(self) -> None:
        while self.used_bytes > self.limit_bytes:
            _, piece = self._pieces.popitem(last=False)
            self.used_bytes -= piece.charged_bytes
            piece.charged_bytes = 0


def _size_bytes(piece: Piece) -> int:
    hash_lists = list(piece.hashes.values())
    hash_bytes = sum(map(len, hash_lists)) + len(hash_lists) * _HASH_LIST_OVERHEAD_BYTES
    return _PIECE_OVERHEAD_BYTES + sys.getsizeof(piece.key[1]) + len(piece.ids) + hash_bytes
