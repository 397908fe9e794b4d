"""Measures each model's prefill work and working set as requests arrive.

The real misses would be a poor measure: they rise whenever an instance leaves, which would ask for it back. So the
meter keeps a sample of recent prompts' blocks, with when each was last used. That tells what any cache would hit.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.demand import CacheStep, PrefillWork, PromptDemand
from coordinator.core.placement import PlacementRequest
from coordinator.scheduler.load.speed import PrefillModel, attention_pairs

INTERVAL_SECONDS = 15.0
AVERAGED_INTERVALS = 8
REMEMBERED_INTERVALS = 40
"""A conversation that has paused for longer counts as a new one."""
SAMPLE_TOKENS = 1024
"""One block is sampled for each so many tokens of a prompt."""
MAX_SAMPLES = 1 << 19
"""For one model. Past this, the oldest are forgotten early."""


@dataclass(slots=True)
class Interval:
    """The sums of one interval's requests."""

    requests: int = 0
    seconds: float = 0.0
    squares: float = 0.0
    if_evicted: dict[int, tuple[float, float]] = field(default_factory=dict)
    """Added seconds and squares, by how many intervals ago the reused tokens were last used."""


class ModelMeter:
    """One model's demand."""

    def __init__(self, now: float) -> None:
        self._ends = now + INTERVAL_SECONDS
        self._current = Interval()
        self._past: deque[Interval] = deque(maxlen=AVERAGED_INTERVALS)
        self._samples: deque[set[int]] = deque([set()], maxlen=REMEMBERED_INTERVALS)
        """By the interval in which they were last used, the current one first."""
        self._sample_count = 0
        self._sample_tokens = SAMPLE_TOKENS
        self._past_sizes: list[int] = []

    def arrived(self, request: PlacementRequest, cached_tokens: int, speed: PrefillModel, now: float) -> None:
        self._advance(now)
        interval, total = self._current, max(request.prompt_tokens, 1)
        reused = self._touch(request) if request.keys else []
        known = sum(tokens for _, tokens in reused)
        seconds = _prefill_seconds(speed, total, max(known, cached_tokens))
        interval.requests += 1
        interval.seconds += seconds
        interval.squares += seconds * seconds
        for age, tokens in reversed(reused):
            known -= tokens
            longer = _prefill_seconds(speed, total, known)
            more_seconds, more_squares = interval.if_evicted.get(age, (0.0, 0.0))
            interval.if_evicted[age] = more_seconds + longer - seconds, more_squares + longer**2 - seconds**2
            seconds = longer

    def demand(self, model: str, now: float) -> PromptDemand:
        """Over the last whole intervals."""
        self._advance(now)
        past, span = self._past, max(len(self._past), 1) * INTERVAL_SECONDS
        steps = []
        for age, size in enumerate(self._past_sizes):
            added = [each.if_evicted[age] for each in past if age in each.if_evicted]
            work = PrefillWork(sum(each[0] for each in added) / span, sum(each[1] for each in added) / span)
            steps.append(CacheStep(size * self._sample_tokens, work))
        work = PrefillWork(sum(each.seconds for each in past) / span, sum(each.squares for each in past) / span)
        requests = sum(each.requests for each in past) or self._current.requests
        return PromptDemand(model, requests / span, work, tuple(steps))

    def _touch(self, request: PlacementRequest) -> list[tuple[int, int]]:
        """Marks the prompt's samples as used. Returns the age and the tokens of those that were known, newest first."""
        keys = request.keys[0]
        stride = max(SAMPLE_TOKENS // keys.block_size, 1)
        if (blocks := len(keys.hashes) // HASH_BYTES) < stride:
            return []
        hashes = memoryview(keys.hashes)[: blocks * HASH_BYTES].cast("Q")[stride - 1 :: stride].tolist()
        self._sample_tokens = stride * keys.block_size
        # A block's hash says nothing of its place in the prompt, or of whose cache it is in.
        samples = set(map(hash, enumerate(hashes, hash((request.adapter or "", request.salt or "")) >> 8)))
        unknown, reused = samples, []
        for age, last_used in enumerate(self._samples):
            if not last_used.isdisjoint(unknown):
                found = unknown & last_used
                last_used -= found
                unknown = unknown - found
                self._sample_count -= len(found)
                reused.append((age, len(found) * self._sample_tokens))
                if not unknown:
                    break
        while self._sample_count + len(samples) > MAX_SAMPLES and len(self._samples) > 1:
            self._sample_count -= len(self._samples.pop())
        if self._sample_count + len(samples) <= MAX_SAMPLES:
            self._samples[0] |= samples
            self._sample_count += len(samples)
        return reused

    def _advance(self, now: float) -> None:
        if now < self._ends:
            return
        ended = int((now - self._ends) // INTERVAL_SECONDS) + 1
        self._ends += ended * INTERVAL_SECONDS
        for _ in range(min(ended, REMEMBERED_INTERVALS + 1)):
            self._past.append(self._current)
            self._past_sizes = [len(each) for each in self._samples]
            self._current = Interval()
            self._samples.appendleft(set())
        self._sample_count = sum(map(len, self._samples))


class DemandMeter:
    """The demand on every model that has an instance."""

    def __init__(self) -> None:
        self._models: dict[str, ModelMeter] = {}

    def keep_models(self, models: Container[str]) -> None:
        self._models = {name: meter for name, meter in self._models.items() if name in models}

    def arrived(self, request: PlacementRequest, cached_tokens: int, speed: PrefillModel, now: float) -> None:
        """`cached_tokens` is the longest match on any rank."""
        if not request.prompt_tokens:
            return
        if (meter := self._models.get(request.model)) is None:
            meter = self._models[request.model] = ModelMeter(now)
        meter.arrived(request, cached_tokens, speed, now)

    def demands(self, now: float) -> list[PromptDemand]:
        return [meter.demand(model, now) for model, meter in self._models.items()]


def _prefill_seconds(speed: PrefillModel, total_tokens: int, cached_tokens: int) -> float:
    """The time for which a typical rank does nothing else. It counts as none until the speed has been learnt."""
    if not speed.trusted:
        return 0.0
    cached_tokens = min(cached_tokens, total_tokens)
    seconds = speed.seconds(total_tokens - cached_tokens, attention_pairs(total_tokens, cached_tokens))
    return speed.typical_factor * (seconds - speed.a + speed.own_a)
