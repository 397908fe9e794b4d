"""Moves the conversations of a draining instance away at an even rate, without knowing how many there are.

If each were to move at a time drawn evenly from the drain, then one that last stayed at `before` would move at its
next turn with the chance `(now - before) / (ends - before)`. Drawing lots would make some moments far worse than
others. So each turn adds its chance, times its cached tokens, to a running total of tokens that are due to move, and
moves if that brings the total nearer to zero.
"""

from collections import OrderedDict

import numpy as np

from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.rollouts.residence import Residence

MAX_CONVERSATIONS = 16_384


class Drain:
    """One instance's gradual drain."""

    def __init__(self, began: float, ends: float) -> None:
        self.ends = ends
        self._began = began
        self._due_tokens = 0.0
        self._stayed_at: OrderedDict[int, float] = OrderedDict()
        """By the longest cached prefix of each conversation's last turn."""

    def moves(self, request: PlacementRequest, residence: Residence, now: float, remember: bool) -> bool:
        """Whether this turn of a conversation on the instance should go elsewhere."""
        if now >= self.ends:
            return True
        prefixes = _prefixes(request, residence)
        known = self._stayed_at.keys() & prefixes
        before = max((self._stayed_at[prefix] for prefix in known), default=self._began)
        due_tokens = self._due_tokens + residence.own_tokens * (now - before) / (self.ends - before)
        moves = 2 * due_tokens > residence.own_tokens
        if remember:
            self._due_tokens = due_tokens - moves * residence.own_tokens
            for prefix in known:
                del self._stayed_at[prefix]
            if not moves:
                self._stayed_at[prefixes[-1]] = now
                if len(self._stayed_at) > MAX_CONVERSATIONS:
                    self._stayed_at.popitem(last=False)
        return moves


def _prefixes(request: PlacementRequest, residence: Residence) -> list[int]:
    """A number for each cached prefix of the prompt, which its later turns will have too."""
    if residence.keys is None:
        return [request.content.opening if request.content else 0]
    sums: list[int] = np.frombuffer(residence.keys.hashes, "<u8").cumsum().tolist()
    return sums
