"""Notices, as requests pass, the prompts that repeat a recent one after differing from it early.

It keeps no text and no token ids, only a fingerprint of each prompt: the lowest byte of each id. The work is a few
array operations, so the lost tokens are an estimate; `divergence.py` counts them for one prompt, on demand.
"""

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from coordinator.tokenizer.prompt import Prompt

LEAST_LOST_TOKENS = 64
LEAST_UNCACHED_SHARE = 0.1
"""A prompt with more than the rest in the cache has lost too little to be looked at, or remembered."""
SHORT_TOKENS = 512
SHORT_PROMPTS_A_SECOND = 20
"""Prompts with fewer uncached tokens lose little and can come by the thousand, so only this many are looked at."""
MOST_TOKENS = 1 << 17
MOST_PROMPTS = 4096
MOST_BYTES = 32 << 20

_RUN_TOKENS = 8
_MIXER = np.uint64(0x9E37_79B9_7F4A_7C15)
_KEYS = 8
_KEY_CHOICES = 32
"""A repeated run takes several of the lowest places, so more are taken than are needed."""
_COMPARED_PROMPTS = 3
_SAMPLES = 16
_DRIFT_TOKENS = 8192
"""How far shared text is looked for from where it used to be."""


class Departure(NamedTuple):
    """The token at which a prompt departs from an earlier one, and what that costs."""

    position: int
    lost_tokens: int
    """About how many uncached tokens the two have in common after it."""
    other_tokens: int
    """Uncached tokens with which some earlier prompt started too, and which were therefore lost to another cause."""


class PromptFingerprints:
    """Recent prompts that missed the cache, each found by a few runs of its tokens wherever those now stand."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._used_bytes = 0
        self._oldest_first: deque[tuple[bytes, list[int]]] = deque()
        self._by_key: dict[int, bytes] = {}
        self._second = self._short_prompts = 0

    def add(self, scope: Hashable, prompt: Prompt, cached_tokens: int, now: float) -> Departure | None:
        """Remembers the prompt, and compares it with the earlier ones of the same scope."""
        if prompt.tokens - cached_tokens < max(LEAST_LOST_TOKENS, LEAST_UNCACHED_SHARE * prompt.tokens):
            return None
        if prompt.tokens - cached_tokens < SHORT_TOKENS and not self._has_time_for_short_prompt(now):
            return None
        new = np.frombuffer(prompt.packed_range(0, MOST_TOKENS), "<u4").astype(np.uint8).tobytes()
        if len(new) - cached_tokens < LEAST_LOST_TOKENS:
            return None
        keys = _keys(new, cached_tokens, hash(scope))
        alike = [self._by_key[key] for key in keys if key in self._by_key]
        self._remember(new, keys)
        if not alike:
            return None
        return _departure(new, [old for old, _ in Counter(alike).most_common(_COMPARED_PROMPTS)], cached_tokens)

    def _has_time_for_short_prompt(self, now: float) -> bool:
        if int(now) != self._second:
            self._second, self._short_prompts = int(now), 0
        self._short_prompts += 1
        return self._short_prompts <= SHORT_PROMPTS_A_SECOND

    def _remember(self, new: bytes, keys: list[int]) -> None:
        self._oldest_first.append((new, keys))
        self._by_key.update(dict.fromkeys(keys, new))
        self._used_bytes += len(new)
        while self._used_bytes > self._most_bytes or len(self._oldest_first) > MOST_PROMPTS:
            old, its_keys = self._oldest_first.popleft()
            self._used_bytes -= len(old)
            for key in its_keys:
                if self._by_key.get(key) is old:
                    del self._by_key[key]


def _keys(new: bytes, start: int, scope: int) -> list[int]:
    """The lowest hashes of all runs from `start` on. Prompts that share most of their runs share some of these."""
    hashes = np.ndarray(len(new) - start - _RUN_TOKENS + 1, "<u8", new, start, (1,)) * _MIXER
    hashes.partition(_KEY_CHOICES)
    return [each ^ scope for each in sorted(set(hashes[:_KEY_CHOICES].tolist()))[:_KEYS]]


def _departure(new: bytes, earlier: list[bytes], cached_tokens: int) -> Departure | None:
    positions = [_first_difference(new, old) for old in earlier]
    # What is cached, or what any earlier prompt has as a prefix, is not lost.
    matched = max(cached_tokens, *positions)
    best = None
    for old, position in zip(earlier, positions, strict=True):
        end = min(len(new), len(old))
        if end - matched >= LEAST_LOST_TOKENS and (share := _share_in_common(new, old, position, position)) >= 0.5:
            if matched > position:
                share = _share_in_common(new, old, matched, position)
            lost_tokens = round(share * (end - matched))
            if lost_tokens >= LEAST_LOST_TOKENS and (best is None or lost_tokens > best.lost_tokens):
                best = Departure(position, lost_tokens, matched - cached_tokens)
    return best


def _first_difference(new: bytes, old: bytes) -> int:
    length = min(len(new), len(old))
    differs = np.frombuffer(new, np.uint8, length) != np.frombuffer(old, np.uint8, length)
    position = int(differs.argmax())
    return position if differs[position] else length


def _share_in_common(new: bytes, old: bytes, start: int, floor: int) -> float:
    """Of evenly spaced runs of `new` from `start` on, how many `old` has nearby and past `floor`."""
    span = min(len(new), len(old)) - start - _RUN_TOKENS
    places = [start + span * (2 * n + 1) // (2 * _SAMPLES) for n in range(_SAMPLES)]
    found = [old.find(new[at : at + _RUN_TOKENS], max(floor, at - _DRIFT_TOKENS), at + _DRIFT_TOKENS) for at in places]
    return 1 - found.count(-1) / _SAMPLES
