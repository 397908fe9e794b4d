"""A tokenized prompt. It is a chain of pieces, which it shares with the prompts that begin like it."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Self
from weakref import ref
from zlib import crc32

from coordinator.core.blocks import ID_BYTES, TokenIds, pack_ids, packed_block_hashes, unpack_ids
from engine_adapters.chat.routes import id_prompts, truncation
from engine_adapters.profile import Route

_HASHED_AT_ONCE_BLOCKS = 4096
_COPIED_WHOLE_TOKENS = 1 << 17
_serials = count(1)


class TokenizeError(Exception):
    """A request cannot be tokenized; the message names the cause and never quotes a prompt."""


class Piece:
    """The ids and block hashes of one stretch of text, shared by the prompts that begin alike up to its end."""

    __slots__ = ("__weakref__", "charged_bytes", "hashes", "ids", "key", "serial", "successor")

    def __init__(self, ids: bytes = b"", key: tuple[int, str] = (0, "")) -> None:
        self.ids = ids
        self.key = key
        """The serial of the piece before it, and its text."""
        self.serial = next(_serials)
        self.hashes: dict[int, bytes] = {}
        """By block size, the hashes of the blocks that end in this piece."""
        self.successor: ref[Piece] | None = None
        """The piece that followed it last time. None if the cache has never held one that follows it."""
        self.charged_bytes = 0


def no_pause() -> None:
    pass


class Prompt:
    """One prompt's token ids, and the hashes of its blocks."""

    __slots__ = ("_hashed", "_hashes", "complete", "pieces", "tokens")

    def __init__(
        self,
        pieces: Sequence[Piece],
        unknown_tokens: int = 0,
        hashed: Callable[[Sequence[Piece]], None] | None = None,
    ) -> None:
        """`hashed` is told of the pieces that have grown by a list of hashes."""
        self.pieces = pieces
        self.tokens = sum([len(piece.ids) for piece in pieces]) // ID_BYTES + unknown_tokens
        """The whole prompt's length, estimated past the first image."""
        self.complete = not unknown_tokens
        """Whether the ids cover the whole prompt."""
        self._hashes: dict[int, bytes] = {}
        self._hashed = hashed

    @classmethod
    def from_ids(cls, ids: TokenIds) -> Self:
        try:
            return cls([Piece(pack_ids(ids))])
        except (TypeError, ValueError):
            raise TokenizeError("token ids must be integers from 0 to 2**32 - 1") from None

    def packed_ids(self) -> bytes:
        return b"".join([piece.ids for piece in self.pieces])

    def packed_range(self, start: int, stop: int) -> bytes:
        """The ids from one position up to another, without a copy of the rest."""
        if self.tokens <= _COPIED_WHOLE_TOKENS:
            return self.packed_ids()[start * ID_BYTES : stop * ID_BYTES]
        parts, start, stop = [], start * ID_BYTES, stop * ID_BYTES
        for piece in self.pieces:
            if start < (size := len(piece.ids)):
                parts.append(piece.ids[max(start, 0) : stop])
            start, stop = start - size, stop - size
            if stop <= 0:
                break
        return b"".join(parts)

    def token_ids(self) -> list[int]:
        """Up to the first image."""
        return unpack_ids(self.packed_ids())

    def truncated(self, kept: slice | None) -> "Prompt":
        if kept is None:
            return self
        start, stop, _ = kept.indices(self.tokens)
        if stop - start == self.tokens:
            return self
        return Prompt([Piece(self.packed_range(start, stop))])

    def hashes(self, block_size: int, pause: Callable[[], None] = no_pause) -> bytes:
        """Eight bytes for each whole block. Only pieces that no earlier prompt has hashed cost anything.

        `pause` is called between stretches of work.
        """
        hashes = self._hashes.get(block_size)
        if hashes is None:
            known = [piece.hashes.get(block_size) for piece in self.pieces]
            first_new = known.index(None) if None in known else len(known)
            new = self._hash_from(first_new, block_size, pause)
            hashes = self._hashes[block_size] = b"".join([*filter(None, known[:first_new]), *new])
        return hashes

    def tail_checksum(self, block_size: int) -> int:
        """Of the ids after the last whole block. 0 if the prompt goes on past its known ids."""
        if not self.complete:
            return 0
        tail_bytes, ids, pieces = self.tokens % block_size * ID_BYTES, b"", reversed(self.pieces)
        while len(ids) < tail_bytes:
            ids = next(pieces).ids[len(ids) - tail_bytes :] + ids
        return crc32(ids)

    def _hash_from(self, first: int, block_size: int, pause: Callable[[], None]) -> list[bytes]:
        block_bytes = block_size * ID_BYTES
        stretch_bytes = block_bytes * _HASHED_AT_ONCE_BLOCKS
        unhashed = self._open_block(first, block_bytes)
        new = []
        since_pause_bytes = 0
        for piece in self.pieces[first:]:
            unhashed += piece.ids
            stretches = []
            for at in range(0, len(unhashed), stretch_bytes):
                stretch = unhashed[at : at + stretch_bytes]
                stretches.append(packed_block_hashes(stretch, block_size))
                since_pause_bytes += len(stretch)
                if since_pause_bytes >= stretch_bytes:
                    since_pause_bytes = 0
                    pause()
            piece.hashes[block_size] = hashes = b"".join(stretches)
            new.append(hashes)
            unhashed = unhashed[len(unhashed) - len(unhashed) % block_bytes :]
        if self._hashed is not None and first < len(self.pieces) - 1:
            self._hashed(self.pieces[first:])
        return new

    def _open_block(self, index: int, block_bytes: int) -> bytes:
        """The ids before piece `index` that do not fill a block."""
        open_bytes = sum([len(piece.ids) for piece in self.pieces[:index]]) % block_bytes
        ids = b""
        while len(ids) < open_bytes:
            index -= 1
            ids = self.pieces[index].ids[len(ids) - open_bytes :] + ids
        return ids


class MediaPrompt(Prompt):
    """A prompt whose ids end at an image, with the packed ids of the text after each image."""

    __slots__ = ("after_media",)
    after_media: tuple[bytes, ...]


def given_ids(route: Route, body: dict[str, Any]) -> list[Prompt] | None:
    """The prompts of a body that carries valid ids, which need no tokenizer."""
    batch = id_prompts(route, body, None) if isinstance(body, dict) else None
    if batch is None:
        return None
    try:
        return [Prompt.from_ids(ids).truncated(truncation(body, None)) for ids in batch]
    except TokenizeError:
        return None
