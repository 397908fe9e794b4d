"""Rendered text to a prompt, tokenizing only the pieces that the cache does not hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from weakref import ref

from coordinator.core.blocks import ID_BYTES, pack_ids
from coordinator.tokenizer.backend import TokenizerBackend
from coordinator.tokenizer.cache import PieceCache
from coordinator.tokenizer.prompt import MediaPrompt, Piece, Prompt
from engine_adapters.chat.rendered import CHARS_PER_TOKEN, Rendered
from engine_adapters.chat.splitting import Splitter

PIECE_CHARS = 1024
"""A piece ends at the first safe cut past this length, so texts that begin alike are cut alike."""
CHAT_PIECES = 8
"""A piece of a chat may be this many times as long, unless a turn ends sooner."""
_CLOSING_CHARS = 128
LONGEST_PIECE_BYTES = 256 << 10
"""In UTF-8. Tokenizing takes up to 100 times as much memory, so the length of a longer piece is only estimated."""
MOST_NEW_TOKENS = 1 << 22
"""Of one text, or half as many if it has few characters for each. The length of the rest is only estimated."""
_ENCODED_AT_ONCE_CHARS = 1 << 15
_BETWEEN_MEDIA = -1
"""In a piece's key, in place of a serial: it is all the text between two images."""


@dataclass(slots=True)
class EncodingPlan:
    """A prompt whose cached start has been found."""

    rendered: Rendered
    chain: list[Piece] = field(default_factory=list)
    cached_chars: int = 0
    new_chars: int = 0


class IncrementalEncoder:
    """Tokenizes rendered text, reusing the ids of the start that an earlier prompt shares.

    Only the first segment is cached. A second one is the start of a reply that is to be continued.
    """

    def __init__(
        self, backend: TokenizerBackend, splitter: Splitter, cache: PieceCache, piece_chars: int = PIECE_CHARS
    ) -> None:
        self.backend = backend
        self.cache = cache
        self._splitter = splitter
        self._piece_chars = piece_chars
        self._roots: dict[tuple[int, ...], Piece] = {}
        """Chains start with the tokenizer's leading special tokens or with none: there are two roots at most."""

    def plan(self, rendered: Rendered) -> EncodingPlan:
        if not rendered.segments:
            return EncodingPlan(rendered, new_chars=len(rendered.before))
        before = tuple(rendered.before)
        chain, at = [self._roots.get(before) or self._roots.setdefault(before, Piece(pack_ids(before)))], 0
        text = rendered.segments[0]
        while (at := self._follow_as_before(chain, text, at)) + self._piece_chars < len(text):
            if chain[-1].successor is None:
                break
            end = self._piece_end(text, at)
            if end == len(text) or (found := self.cache.get((chain[-1].serial, text[at:end]))) is None:
                break
            chain[-1].successor = ref(found)
            chain.append(found)
            at = end
        plan = EncodingPlan(rendered, chain, at, sum(map(len, rendered.segments)) - at)
        if rendered.after_media:
            *between, last = rendered.after_media
            plan.new_chars += sum(len(each) for each in between if not self.cache.get((_BETWEEN_MEDIA, each)))
            plan.new_chars += self.plan(Rendered([last])).new_chars
        return plan

    def finish(self, plan: EncodingPlan, remember: bool, pause: Callable[[], None]) -> Prompt:
        """`pause` is called between stretches of work, and may raise to abandon it."""
        rendered, chain = plan.rendered, plan.chain
        if not rendered.segments:
            return Prompt.from_ids(rendered.before).truncated(rendered.kept)

        first, *others = rendered.segments
        last_cached = len(chain) - 1
        skipped_chars = self._extend(chain, first, plan.cached_chars, pause)
        # The root is kept apart, and the last piece ends where the text does and not at a safe cut.
        if remember and len(chain) > 2:
            for piece, successor in pairwise(chain[last_cached:-1]):
                piece.successor = ref(successor)
            self.cache.keep(chain[1:-1])
        for segment in others:
            skipped_chars += len(segment) if skipped_chars else self._extend(chain, segment, 0, pause)
        if unknown_tokens := rendered.unknown_tokens + skipped_chars // CHARS_PER_TOKEN:
            if skipped_chars or not rendered.after_media:
                return Prompt(chain, unknown_tokens, self.cache.recount)
            prompt = MediaPrompt(chain, unknown_tokens, self.cache.recount)
            prompt.after_media = self._after_media(rendered.after_media, remember, pause)
            return prompt
        if rendered.after:
            chain.append(Piece(pack_ids(rendered.after)))
        return Prompt(chain, 0, self.cache.recount).truncated(rendered.kept)

    def _after_media(self, texts: Sequence[str], remember: bool, pause: Callable[[], None]) -> tuple[bytes, ...]:
        """The last text grows from turn to turn, as a prompt does. Those before it are cached whole."""
        pieces = []
        for number, text in enumerate(texts, 1 - len(texts)):
            if not number or (piece := self.cache.get((_BETWEEN_MEDIA, text))) is None:
                prompt = self.finish(self.plan(Rendered([text])), remember and not number, pause)
                if not prompt.complete:
                    return ()
                piece = Piece(prompt.packed_ids(), (_BETWEEN_MEDIA, text))
                pause()
            pieces.append(piece)
        if remember:
            self.cache.keep(pieces[:-1])
        return tuple(piece.ids for piece in pieces)

    def _piece_end(self, text: str, at: int) -> int:
        """A chat is sure to be cut at its closing marker, so it can have longer pieces, and fewer to walk each turn."""
        splitter, least = self._splitter, at + self._piece_chars
        if splitter.next_marker(text, len(text) - _CLOSING_CHARS, len(text)) is None:
            return splitter.next_cut(text, least)
        most = at + CHAT_PIECES * self._piece_chars
        return splitter.next_marker(text, least, most) or splitter.next_cut(text, most)

    def _follow_as_before(self, chain: list[Piece], text: str, at: int) -> int:
        """Appends the pieces that came next last time, while the text has them. That is cheaper than finding cuts."""
        start, piece = at, chain[-1]
        while piece.successor and (guess := piece.successor()) and guess.charged_bytes:
            known = guess.key[1]
            if text[at : at + len(known)] != known:
                break
            chain.append(piece := guess)
            at += len(known)
        # Each piece but the last is followed by what followed it when it was cut.
        if at > start and not self._splitter.cuts_at(text, at):
            at -= len(chain.pop().key[1])
        return at

    def _extend(self, chain: list[Piece], text: str, at: int, pause: Callable[[], None]) -> int:
        """Appends the pieces of the text from `at` on, and returns how many characters were left out."""
        room_bytes = min(max(len(text), MOST_NEW_TOKENS) // 2, MOST_NEW_TOKENS) * ID_BYTES
        while at < len(text) and room_bytes > 0:
            texts, stop = [], min(at + _ENCODED_AT_ONCE_CHARS, len(text))
            while at < stop:
                end = self._piece_end(text, at)
                if end - at > LONGEST_PIECE_BYTES // 4 and _is_too_long(text, at, end):
                    break
                texts.append(text[at:end])
                at = end
            if not texts:
                break
            for piece_text, ids in zip(texts, self.backend.encode(texts), strict=True):
                chain.append(Piece(ids, (chain[-1].serial, piece_text)))
            if at < len(text):
                room_bytes -= sum([len(piece.ids) for piece in chain[-len(texts) :]])
                pause()
        return len(text) - at


def _is_too_long(text: str, start: int, end: int) -> bool:
    return end - start > LONGEST_PIECE_BYTES or len(text[start:end].encode(errors="replace")) > LONGEST_PIECE_BYTES
