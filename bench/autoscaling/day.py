"""A day-shaped load, made of a trace's conversations."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.simulate.trace import TraceRequest


@dataclass(frozen=True)
class Day:
    """Conversations start at random, at a rate that follows a cosine from the night to the peak and back."""

    seconds: float
    peak_starts_per_second: float
    night_share: float = 0.15
    seed: int = 0

    def share_of_peak(self, now: float) -> float:
        return self.night_share + (1 - self.night_share) * (1 - math.cos(2 * math.pi * now / self.seconds)) / 2

    def requests(self, conversations: Sequence[Sequence[TraceRequest]]) -> list[TraceRequest]:
        """Turns keep their recorded pauses. Each playing has blocks of its own."""
        draw, requests, now = random.Random(self.seed), [], 0.0
        block_range = 1 + max(max(turn.blocks) for turns in conversations for turn in turns)
        while (now := now + draw.expovariate(self.peak_starts_per_second)) < self.seconds:
            if draw.random() < self.share_of_peak(now):
                turns, offset = draw.choice(conversations), len(requests) * block_range
                requests += [
                    turn._replace(
                        arrival_seconds=now + turn.arrival_seconds - turns[0].arrival_seconds,
                        blocks=[block + offset for block in turn.blocks],
                    )
                    for turn in turns
                ]
        return sorted(each for each in requests if each.arrival_seconds < self.seconds)
