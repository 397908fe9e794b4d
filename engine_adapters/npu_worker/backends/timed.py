"""A back end that computes nothing and takes as long as a cost model says."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.npu_worker.backends.script import Script
from engine_adapters.npu_worker.core.batching import Batch
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.ranks.paged_rank import Sampled
from engine_adapters.npu_worker.ranks.rank import RankInfo
from engine_adapters.npu_worker.request import Logprob, Sampling
from engine_adapters.npu_worker.settings import Settings

DEFAULT_CACHE_TOKENS = 1 << 20
DEFAULT_MAX_MODEL_LEN = 1 << 17
_MAX_CATCH_UP_SECONDS = 0.25


@dataclass(slots=True)
class _Progress:
    digest: int
    arrived_at: float
    logprobs: int | None
    decode_steps: int = 0


class TimedRunner:
    """Sleeps for each batch as long as the cost model says, and answers with scripted words."""

    default_batch_tokens = 8192

    def __init__(self, settings: Settings, renderer: ChatRenderer) -> None:
        self._settings = settings
        self._script = Script(renderer.tokenizer)
        self._info = RankInfo(
            num_blocks=settings.num_blocks or max(1, DEFAULT_CACHE_TOKENS // settings.block_size),
            block_size=settings.block_size,
            max_model_len=settings.max_model_len or DEFAULT_MAX_MODEL_LEN,
            dtype=f"timed-{settings.dtype}",
        )
        self._progress: dict[int, _Progress] = {}
        self._busy_until = 0.0

    async def load(self) -> RankInfo:
        return self._info

    def kv_layers(self) -> list[tuple[Any, Any]]:
        """One number a token, so that hand-offs use the real transport and fail in the real ways."""
        import numpy

        key, value = numpy.zeros((2, self._info.num_blocks, self._info.block_size, 1, 1), numpy.float32)
        return [(key, value)]

    def transfer_seconds(self, tokens: int) -> float:
        return tokens * self._settings.cost.transfer_token_seconds / self._settings.speed

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        self._progress[sequence.id] = _Progress(Script.digest(sequence.tokens), time.monotonic(), sampling.logprobs)

    def remove(self, sequence: Sequence) -> None:
        del self._progress[sequence.id]

    def resume(self) -> None:
        self._busy_until = max(self._busy_until, time.monotonic())

    async def execute(self, batch: Batch, layer_ready: Callable[[int], None] | None) -> Sampled:
        seconds = self._settings.cost.batch_seconds(batch, self._info.block_size) / self._settings.speed
        if self._settings.steps_per_token > 1:
            batch.decodes = [sequence for sequence in batch.decodes if self._token_is_due(sequence)]
        sampled = Sampled([], {})
        for sequence in batch.sampled():
            progress = self._progress[sequence.id]
            token = self._script.token_after(progress.digest)
            progress.digest = Script.digest([token], progress.digest)
            sampled.tokens.append(token)
            if progress.logprobs is not None:
                sampled.logprobs[sequence.id] = Logprob(0.0, [(token, 0.0)][: progress.logprobs])
        # A step starts when the last one was due to end, not when we woke, so that late timers do not add up.
        now = time.monotonic()
        arrivals = [self._progress[chunk.sequence.id].arrived_at for chunk in batch.prefills]
        start = max(self._busy_until, now - _MAX_CATCH_UP_SECONDS, *arrivals)
        self._busy_until = start + seconds
        await asyncio.sleep(max(0.0, self._busy_until - now))
        if layer_ready is not None:
            layer_ready(0)
        return sampled

    def free_memory(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def _token_is_due(self, sequence: Sequence) -> bool:
        progress = self._progress[sequence.id]
        progress.decode_steps += 1
        return progress.decode_steps % self._settings.steps_per_token == 0
