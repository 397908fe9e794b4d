"""Agents in a closed loop: each sends its next turn some seconds after its last reply. It has no clock and no I/O."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from coordinator.simulate.summary import Answer, Summary, summarise
from coordinator.simulate.trace import TraceRequest


@dataclass(frozen=True, slots=True)
class ClosedLoop:
    """How many agents there are, how they pause, and which part of the run is counted."""

    agents: int
    start_seconds: float = 300.0
    """Each agent starts at a random time before this."""
    count_from_seconds: float = 600.0
    end_seconds: float = 2100.0
    think_seconds: float = 5.0
    """The mean of the exponential pause between a reply and the next turn."""
    retry_seconds: float = 10.0
    max_output_tokens: int | None = None
    """Longer replies are cut short, and the agent waits `output_token_seconds` for each token that was cut."""
    output_token_seconds: float = 0.02
    seed: int = 0


class LoopSummary(Summary, frozen=True):
    """The turns that ended in the counted time. The worst wait also covers the warm-up and turns that still wait."""

    turns_per_minute: float
    refusals: int
    """Tries that were refused or failed in the counted time. Each was tried again."""
    still_waiting: int


def conversations(requests: Sequence[TraceRequest]) -> tuple[int, list[list[TraceRequest]]]:
    """How many blocks every request starts with, and the requests grouped by the block that follows those."""
    common = 0
    for column in zip(*(request.blocks[:-1] for request in requests), strict=False):
        if len(set(column)) > 1:
            break
        common += 1
    groups: dict[tuple[int, ...], list[TraceRequest]] = {}
    for request in requests:
        groups.setdefault(tuple(request.blocks[common : common + 1]), []).append(request)
    return (common, list(groups.values())) if len(groups) > 1 else (0, [list(requests)])


class Agents:
    """Says what each agent sends and when, and keeps the figures. Agents are numbered from 0.

    An agent's conversations and pauses depend only on the seed, so every router is given the same work.
    """

    def __init__(self, requests: Sequence[TraceRequest], loop: ClosedLoop) -> None:
        self.loop = loop
        self._common_blocks, self._conversations = conversations(requests)
        self._block_range = 1 + max(max(request.blocks, default=0) for request in requests)
        self._draws = [random.Random(f"{loop.seed}/{agent}") for agent in range(loop.agents)]
        self.starts = [draw.uniform(0, loop.start_seconds) for draw in self._draws]
        self._scripts = [self._script(agent) for agent in range(loop.agents)]
        self._turns: dict[int, TraceRequest] = {}
        self._waiting: set[int] = set()
        self._answers: list[Answer] = []
        self._refusals = 0
        self._worst_seconds = 0.0

    def turn(self, agent: int, now: float) -> TraceRequest:
        """What it sends now. After a refusal that is the same turn, with the arrival time of its first try."""
        if agent not in self._turns:
            self._turns[agent] = next(self._scripts[agent])._replace(arrival_seconds=now)
        self._waiting.add(agent)
        turn = self._turns[agent]
        return turn._replace(output_tokens=self._sent_output_tokens(turn))

    def refused(self, agent: int, now: float) -> float:
        """When it tries again."""
        self._refusals += self._counts(now)
        return now + self.loop.retry_seconds

    def first_token(self, agent: int, now: float) -> None:
        self._waiting.discard(agent)
        self._worst_seconds = max(self._worst_seconds, now - self._turns[agent].arrival_seconds)

    def finished(self, agent: int, answer: Answer, now: float) -> float:
        """When it sends its next turn."""
        turn = self._turns.pop(agent)
        if self._counts(now):
            self._answers.append(answer)
        cut_seconds = (turn.output_tokens - self._sent_output_tokens(turn)) * self.loop.output_token_seconds
        return now + cut_seconds + self.loop.think_seconds * self._draws[agent].expovariate(1)

    def summary(self) -> LoopSummary:
        """Call it at the end of the run."""
        loop, ended = self.loop, summarise(self._answers, len(self._answers))
        open_waits = [loop.end_seconds - self._turns[agent].arrival_seconds for agent in self._waiting]
        return LoopSummary(
            requests=ended.requests,
            unserved=0,
            cached_share=ended.cached_share,
            mean_seconds=ended.mean_seconds,
            median_seconds=ended.median_seconds,
            p99_seconds=ended.p99_seconds,
            worst_seconds=max([self._worst_seconds, *open_waits]),
            output_token_seconds=ended.output_token_seconds,
            turns_per_minute=60 * ended.requests / (loop.end_seconds - loop.count_from_seconds),
            refusals=self._refusals,
            still_waiting=len(open_waits),
        )

    def _counts(self, now: float) -> bool:
        return self.loop.count_from_seconds <= now <= self.loop.end_seconds

    def _sent_output_tokens(self, turn: TraceRequest) -> int:
        return min(turn.output_tokens, self.loop.max_output_tokens or turn.output_tokens)

    def _script(self, agent: int) -> Iterator[TraceRequest]:
        """Conversations one after another. Each playing gets block numbers of its own, so that none is shared."""
        common = self._common_blocks
        for playing in count(1 + agent, self.loop.agents):
            offset = playing * self._block_range
            for turn in self._draws[agent].choice(self._conversations):
                yield turn._replace(blocks=turn.blocks[:common] + [block + offset for block in turn.blocks[common:]])
