"""Paged attention through torch_npu's own calls, which read the block table directly."""

import itertools
from functools import cache

import torch

from engine_adapters.npu_worker.backends.torch.attention import Span, slots_of
from engine_adapters.npu_worker.backends.torch.pool import KvPool

DTYPES = (torch.float16, torch.bfloat16)
BLOCK_SIZES = (128, 256, 384, 512)
"""The only ones that the fused kernel takes for a prefill."""
_MASK_SIDE = 2048
_CAUSAL_FROM_LOWER_RIGHT = 3


@cache
def _mask(device: torch.device) -> torch.Tensor:
    """The kernel tiles this one matrix, whatever the lengths are."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1).to(device)


class NpuAttention:
    """One step's attention on an Ascend device, with its block table built once for all layers."""

    def __init__(self, pool: KvPool, spans: list[Span], decodes: int) -> None:
        self._pool = pool
        device = pool.layers[0][0].device
        written = [slots_of(span, pool.block_size)[span.start :] for span in spans]
        self._written = torch.cat(written).to(device, torch.int32)
        width = max(len(span.blocks) for span in spans)
        table = [span.blocks + [0] * (width - len(span.blocks)) for span in spans]
        self._block_table = torch.tensor(table, dtype=torch.int32).to(device)
        self._query_ends = list(itertools.accumulate(span.end - span.start for span in spans))
        self._lengths = [span.end for span in spans]

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        import torch_npu

        keys, values = self._pool.layers[layer]
        # The default mode, PA_NZ, is for caches in another layout than [blocks, block size, heads, head size].
        torch_npu.npu_scatter_pa_kv_cache(
            key.contiguous(), value.contiguous(), keys, values, self._written, cache_mode="Norm"
        )
        output: torch.Tensor = torch_npu.npu_fused_infer_attention_score(
            query.contiguous(),
            keys.flatten(2),
            values.flatten(2),
            atten_mask=_mask(query.device),
            block_table=self._block_table,
            block_size=self._pool.block_size,
            input_layout="TND",
            actual_seq_lengths=self._query_ends,
            actual_seq_lengths_kv=self._lengths,
            num_heads=query.shape[1],
            num_key_value_heads=key.shape[1],
            scale=scale,
            sparse_mode=_CAUSAL_FROM_LOWER_RIGHT,
        )[0]
        return output
