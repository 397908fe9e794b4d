"""Where a prompt parts from an earlier one that it otherwise repeats, and so loses that one's cache."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence

from coordinator.core.blocks import ID_BYTES
from coordinator.tokenizer.prompt import Prompt

LEAST_LOST_TOKENS = 32
_MOST_PROMPTS = 2048
_RUN_BYTES = 8 * ID_BYTES
"""Shorter runs of ids recur by chance."""
_DRIFT_BYTES = 2048 * ID_BYTES
"""How far shared text is looked for from where it used to be."""
_SAMPLES = 8
_FINALISTS = 3
_CHUNK_OVERHEAD_BYTES = 48


class RecentPrompts:
    """The ids of the latest prompts, bounded in count and in bytes. Safe to share between threads."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._prompts: deque[tuple[str, Sequence[bytes], int]] = deque()
        self._lock = threading.Lock()

    def add(self, prompt: Prompt, dialect: str) -> None:
        size_bytes = prompt.tokens * ID_BYTES + len(prompt.pieces) * _CHUNK_OVERHEAD_BYTES
        if prompt.tokens < LEAST_LOST_TOKENS or size_bytes > self.limit_bytes // 4:
            return
        chunks = tuple([piece.ids for piece in prompt.pieces])
        with self._lock:
            self._prompts.append((dialect, chunks, size_bytes))
            self.used_bytes += size_bytes
            while self.used_bytes > self.limit_bytes or len(self._prompts) > _MOST_PROMPTS:
                self.used_bytes -= self._prompts.popleft()[2]

    def newest_first(self, dialect: str) -> Iterable[bytes]:
        with self._lock:
            prompts = list(self._prompts)
        return (b"".join(chunks) for own, chunks, _ in reversed(prompts) if own == dialect)


def find_divergence(new: bytes, earlier: Iterable[bytes]) -> tuple[int, int] | None:
    """For packed ids: the position of the first token that differs, and the shared tokens after it that are lost.

    An earlier prompt counts as the same conversation if the two share at least half of what follows that position.
    Prompts that hold all of the new one are passed over, so that a request can still be explained after it was sent.
    """
    matched = 0
    alike: list[tuple[float, int, bytes]] = []
    for old in earlier:
        common = _common_bytes(new, 0, old, 0)
        if common < len(new):
            matched = max(matched, common)
            if estimate := _estimate_shared_bytes(new, old, common):
                alike = sorted([*alike, (estimate + common, common, old)], key=lambda entry: -entry[0])[:_FINALISTS]

    best: tuple[int, int] | None = None
    for _, common, old in alike:
        runs = _shared_runs(new, old, common)
        if 2 * sum(end - start for start, end in runs) < min(len(new), len(old)) - common:
            continue
        # What another prompt holds as a prefix is not lost.
        lost = sum(max(0, end - max(start, matched)) for start, end in runs) // ID_BYTES
        if lost >= LEAST_LOST_TOKENS and (best is None or lost > best[1]):
            best = (common // ID_BYTES, lost)
    return best


def _common_bytes(new: bytes, new_at: int, old: bytes, old_at: int) -> int:
    """The length of the whole ids that are equal from these places on, by steps that double and then halve."""
    most = min(len(new) - new_at, len(old) - old_at)
    length, step, growing = 0, ID_BYTES, True
    while step >= ID_BYTES:
        if length + step <= most and old.startswith(new[new_at + length : new_at + length + step], old_at + length):
            length += step
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return length


def _find_run(new: bytes, at: int, old: bytes, near: int, floor: int) -> int:
    run = new[at : at + _RUN_BYTES]
    found = old.find(run, max(floor, near - _RUN_BYTES), near + _DRIFT_BYTES)
    if found < 0:
        found = old.rfind(run, max(floor, near - _DRIFT_BYTES), max(floor, near + _RUN_BYTES))
    return found if found % ID_BYTES == 0 else -1


def _estimate_shared_bytes(new: bytes, old: bytes, common: int) -> float:
    span = min(len(new), len(old)) - common - _RUN_BYTES
    if span + _RUN_BYTES < LEAST_LOST_TOKENS * ID_BYTES:
        return 0
    places = (common + span * (2 * n + 1) // (2 * _SAMPLES) // ID_BYTES * ID_BYTES for n in range(_SAMPLES))
    hits = sum(_find_run(new, at, old, at, common) >= 0 for at in places)
    return span * hits / _SAMPLES if 4 * hits >= _SAMPLES else 0


def _shared_runs(new: bytes, old: bytes, common: int) -> list[tuple[int, int]]:
    """The stretches of the new prompt, past the common prefix, that the old one has too."""
    runs: list[tuple[int, int]] = []
    at, shift, spare = common, 0, len(old) - common
    while at + _RUN_BYTES <= len(new) and at + shift < len(old) + _DRIFT_BYTES and spare > 0:
        found = _find_run(new, at, old, at + shift, common)
        if found < 0:
            # The longer a stretch of new text has been, the larger the steps through it.
            unshared = at - (runs[-1][1] if runs else common)
            at += ID_BYTES * (1 + unshared // _RUN_BYTES // 8)
            continue
        length = min(_common_bytes(new, at, old, found), spare)
        runs.append((at, at + length))
        at, shift, spare = at + length, found - at, spare - length
    return runs
