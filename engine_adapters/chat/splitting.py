"""Places where text can be cut so that its pieces tokenize as the whole does, found by testing the tokenizer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

_SEARCHED_AT_ONCE_CHARS = 1 << 16
_LONGEST_MARKER_CHARS = 64
_MOST_MARKERS = 8

_LETTER = "[A-Za-z]"
_IDEOGRAPH = "[\u4e00-\u9fa5\u3041-\u3096]"
_BEFORE = ("", "Tide ", "it'", "x = 12", "  \n\n", "(Ab", "潮汐", "é.", "A")
_AFTER = ("", "b c", " x", "\n\nY", "345", "'s", ",.", "汐 ", "\u0301e")


@dataclass(frozen=True, slots=True)
class _Rule:
    pattern: str
    """Matches the text that starts at the cut."""
    lefts: tuple[str, ...]
    right: str


_WORD_RULES = (
    _Rule(f" (?<={_LETTER} )", ("e", "I"), " "),
    _Rule(f"\n(?<={_LETTER}\n)", ("e", "I"), "\n"),
    _Rule(f",(?<={_LETTER},)", ("e", "I"), ","),
    _Rule(f"7(?<={_LETTER}7)", ("e", "I"), "7"),
    _Rule(" (?<=[0-9] )", ("0", "7"), " "),
    _Rule(",(?<=[0-9],)", ("0", "7"), ","),
    _Rule(" (?<=[\u0410-\u044f\u0627-\u064a\uac00-\ud7a3] )", ("я", "م", "다"), " "),
    _Rule(f"，(?<={_IDEOGRAPH}，)", ("的", "は"), "，"),
    _Rule(f"。(?<={_IDEOGRAPH}。)", ("的", "は"), "。"),
)


class Splitter:
    """Finds the places where a text can be cut without changing its ids."""

    def __init__(self, word_patterns: Sequence[str], marker_patterns: Sequence[str] = ()) -> None:
        patterns = [*marker_patterns, *word_patterns]
        self._pattern = re.compile("|".join(patterns)) if patterns else None
        self._markers = re.compile("|".join(marker_patterns)) if marker_patterns else None

    def next_marker(self, text: str, start: int, end: int) -> int | None:
        found = self._markers.search(text, start, end) if self._markers else None
        return found.start() if found else None

    def next_cut(self, text: str, start: int) -> int:
        """The first cut from `start` on, or the length of the text."""
        if self._pattern is not None:
            # A search holds the GIL, so a long one goes in stretches.
            for at in range(start, len(text), _SEARCHED_AT_ONCE_CHARS):
                if found := self._pattern.search(text, at, at + _SEARCHED_AT_ONCE_CHARS + _LONGEST_MARKER_CHARS):
                    return found.start()
        return len(text)

    def cuts_at(self, text: str, at: int) -> bool:
        return self._pattern is not None and self._pattern.match(text, at) is not None


def safe_splitter(tokenizer: Tokenizer, markers: Iterable[str]) -> Splitter:
    """A cut must lie outside every added token, and give the same words and ids in each of many settings."""
    added = list(tokenizer.get_added_tokens_decoder().values())
    usable = [marker for marker in markers if _stands_alone(marker, added, tokenizer)][:_MOST_MARKERS]
    safe = [re.escape(marker) for marker in usable if _same_ids(tokenizer, _settings(("", "e", " ", "\n"), marker))]
    patterns = []
    for rule in _WORD_RULES:
        settings = _settings(rule.lefts, rule.right)
        if not _touches_added(rule, added) and _same_words(tokenizer, settings) and _same_ids(tokenizer, settings):
            patterns.append(rule.pattern)
    return Splitter(patterns, safe)


def _settings(lefts: Iterable[str], right: str) -> list[tuple[str, str]]:
    return [(before + left, right + after) for before in _BEFORE for left in lefts for after in _AFTER]


def _stands_alone(marker: str, added: list[Any], tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer starts a token wherever this text occurs, whatever is around it."""
    normalizes = tokenizer.normalizer is not None and "[]" not in repr(tokenizer.normalizer)
    for token in added:
        text = token.content
        if text.startswith(marker) and (token.lstrip or token.single_word or (token.normalized and normalizes)):
            return False
        at = text.find(marker[0], 1)
        while at > 0:
            if marker.startswith(text[at : at + len(marker)]):
                return False
            at = text.find(marker[0], at + 1)
    return len(marker) <= _LONGEST_MARKER_CHARS and not any(token.single_word for token in added)


def _touches_added(rule: _Rule, added: list[Any]) -> bool:
    pattern = re.compile(rule.pattern)
    return any(
        token.single_word or pattern.search(token.content + (rule.right if token.rstrip else "")) for token in added
    )


def _same_words(tokenizer: Tokenizer, settings: list[tuple[str, str]]) -> bool:
    """Equal ids could be luck. Equal words are not, since no merge crosses from one word to the next."""
    normalizer, pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    if pre_tokenizer is None:
        return False

    def words(text: str) -> list[str]:
        normal = text if normalizer is None else normalizer.normalize_str(text)
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(normal)]

    known = {text: words(text) for text in {text for setting in settings for text in setting}}
    return all(words(left + right) == known[left] + known[right] for left, right in settings)


def _same_ids(tokenizer: Tokenizer, settings: list[tuple[str, str]]) -> bool:
    texts = list({text for left, right in settings for text in (left, right, left + right)})
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
    return all(ids[left + right] == ids[left] + ids[right] for left, right in settings)
