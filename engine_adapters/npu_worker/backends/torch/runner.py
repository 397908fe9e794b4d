"""Computes batches in a thread of its own, so that the event loop goes on serving."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from engine_adapters.npu_worker.backends.torch import npu_attention
from engine_adapters.npu_worker.backends.torch.attention import GatheredAttention, Span
from engine_adapters.npu_worker.backends.torch.device import Device, cpu_threads, open_device
from engine_adapters.npu_worker.backends.torch.model import Attention, Model
from engine_adapters.npu_worker.backends.torch.pool import KvPool
from engine_adapters.npu_worker.backends.torch.sampler import Row, sample
from engine_adapters.npu_worker.core.batching import Batch
from engine_adapters.npu_worker.core.blocks import Copy
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.ranks.paged_rank import Sampled
from engine_adapters.npu_worker.ranks.rank import RankInfo
from engine_adapters.npu_worker.request import Sampling, SetupError
from engine_adapters.npu_worker.settings import Settings

_CPU_BATCH_TOKENS = 512


class _Step(NamedTuple):
    copies: list[Copy]
    tokens: list[int]
    spans: list[Span]
    decodes: int
    rows: list[Row]
    last_tokens: list[int]
    """For each of `rows`, the index in `tokens` whose logits it needs."""


class TorchRunner:
    """A runner that computes batches with a real model, in a thread of its own."""

    default_batch_tokens = 8192
    _device: Device

    def __init__(self, settings: Settings, rank: int) -> None:
        self._settings = settings
        self._rank = rank
        self._thread = ThreadPoolExecutor(1, f"npu-worker-rank-{rank}")
        self._samplings: dict[int, Sampling] = {}

    async def load(self) -> RankInfo:
        return await asyncio.wrap_future(self._thread.submit(self._load))

    def kv_layers(self) -> list[tuple[Any, Any]]:
        return self._pool.layers

    def transfer_seconds(self, tokens: int) -> float:
        return 0.0

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        self._samplings[sequence.id] = sampling

    def remove(self, sequence: Sequence) -> None:
        del self._samplings[sequence.id]

    def resume(self) -> None:
        pass

    async def execute(self, batch: Batch, layer_ready: Callable[[int], None] | None) -> Sampled:
        return await asyncio.wrap_future(self._thread.submit(self._compute, self._plan(batch), layer_ready))

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)

    def free_memory(self) -> None:
        # A load that failed has set only some of them.
        for name in ("_model", "_pool"):
            vars(self).pop(name, None)
        if hasattr(self, "_device"):
            self._device.empty_cache()

    def _load(self) -> RankInfo:
        settings = self._settings
        self._device = device = open_device(settings.device, self._rank)
        torch.set_num_threads(settings.threads or cpu_threads(settings.dp_size))
        if device.kind == "cpu":
            self.default_batch_tokens = _CPU_BATCH_TOKENS
        self._model = model = Model(settings, device)
        self._attention: Callable[[KvPool, list[Span], int], Attention] = GatheredAttention
        if device.kind == "npu" and model.dtype in npu_attention.DTYPES:
            if settings.block_size not in npu_attention.BLOCK_SIZES:
                raise SetupError(
                    f"in half precision on an NPU, --block-size must be one of {npu_attention.BLOCK_SIZES}"
                )
            self._attention = npu_attention.NpuAttention
        self._pool = KvPool(settings, model, device)
        # A first step finds a broken device now, and keeps one-off set-up out of the first request's time.
        self._compute(_Step([], [0], [Span([0], 0, 1)], 0, [Row(Sequence(0, [0]), Sampling())], [0]), None)
        dtype = str(model.dtype).removeprefix("torch.")
        return RankInfo(
            self._pool.num_blocks, settings.block_size, model.max_model_len, dtype, vocab_size=model.vocab_size
        )

    def _plan(self, batch: Batch) -> _Step:
        decodes = sorted(batch.decodes, key=lambda sequence: len(sequence.tokens))
        parts = [(sequence, len(sequence.tokens) - 1, len(sequence.tokens)) for sequence in decodes]
        parts += [(sequence, start, end) for sequence, start, end, _ in batch.prefills]
        tokens: list[int] = []
        spans, last_token = [], {}
        for sequence, start, end in parts:
            tokens += sequence.tokens[start:end]
            spans.append(Span(list(sequence.blocks), start, end))
            last_token[sequence] = len(tokens) - 1
        rows = [Row(sequence, self._samplings[sequence.id]) for sequence in batch.sampled()]
        return _Step(batch.copies, tokens, spans, len(decodes), rows, [last_token[row.sequence] for row in rows])

    @torch.inference_mode()
    def _compute(self, step: _Step, layer_ready: Callable[[int], None] | None) -> Sampled:
        self._pool.copy(step.copies)
        sampled = Sampled([], {})
        if step.tokens:
            attention = self._attention(self._pool, step.spans, step.decodes)
            place = self._device.place
            logits = self._model.logits(
                torch.tensor(step.tokens, device=place),
                torch.cat([torch.arange(span.start, span.end) for span in step.spans]).to(place),
                attention if layer_ready is None else self._announcing(attention, layer_ready),
                torch.tensor(step.last_tokens, dtype=torch.long, device=place),
            )
            if step.rows:
                sampled = sample(logits, step.rows)
        self._device.synchronize()
        return sampled

    def _announcing(self, attention: Attention, layer_ready: Callable[[int], None]) -> Attention:
        def attend(
            layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
        ) -> torch.Tensor:
            output = attention(layer, query, key, value, scale)
            self._device.synchronize()  # A transport may read the cache outside the device's stream.
            layer_ready(layer)
            return output

        return attend
