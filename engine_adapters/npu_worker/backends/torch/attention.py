"""Paged attention from stock torch operators: gather a sequence's K and V, then call the fused kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from engine_adapters.npu_worker.backends.torch.pool import KvPool

_GATHER_BYTES = {"cpu": 512 << 10}
"""Decoding sequences are gathered together up to this size: within a core's cache, or enough to fill an accelerator."""
_ACCELERATOR_GATHER_BYTES = 512 << 20


class Span(NamedTuple):
    """A sequence's part of a step: its tokens from `start` up to `end`."""

    blocks: list[int]
    start: int
    end: int


class _Group(NamedTuple):
    rows: slice
    slots: torch.Tensor
    mask: torch.Tensor | None


def slots_of(span: Span, block_size: int) -> torch.Tensor:
    """Where each of the sequence's first `end` tokens is kept."""
    return (torch.tensor(span.blocks)[:, None] * block_size + torch.arange(block_size)).flatten()[: span.end]


class GatheredAttention:
    """One step's attention from stock torch operators, with its slots worked out once for all layers.

    The first `decodes` spans have one token each, and come shortest sequence first.
    """

    def __init__(self, pool: KvPool, spans: list[Span], decodes: int) -> None:
        self._pool = pool
        keys = pool.by_slot[0][0]
        slots = [slots_of(span, pool.block_size) for span in spans]
        self._written = torch.cat([own[span.start :] for own, span in zip(slots, spans, strict=True)]).to(keys.device)
        most_tokens = _GATHER_BYTES.get(keys.device.type, _ACCELERATOR_GATHER_BYTES) // keys[0].nbytes
        self._decodes = [_decode_group(rows, slots[rows], keys) for rows in _batches(spans[:decodes], most_tokens)]
        self._prefills = []
        row = decodes
        for own, (_, start, end) in zip(slots[decodes:], spans[decodes:], strict=True):
            mask = _causal_mask(start, end, keys) if start else None
            self._prefills.append(_Group(slice(row, row + end - start), own.to(keys.device), mask))
            row += end - start

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        keys, values = self._pool.by_slot[layer]
        # All writes come first: a sequence may share blocks that another is filling in this very step.
        keys.index_copy_(0, self._written, key)
        values.index_copy_(0, self._written, value)
        kv_heads, head_dim = keys.shape[1:]
        query = torch.unflatten(query, 1, (kv_heads, -1))
        output = query.new_empty(query.shape)
        for rows, slots, mask in self._decodes:
            # The query heads that share a KV head act as its queries, so K and V are read once.
            shape = (rows.stop - rows.start, -1, kv_heads, head_dim)
            k, v = (cache.index_select(0, slots).view(shape).transpose(1, 2) for cache in (keys, values))
            output[rows] = scaled_dot_product_attention(query[rows], k, v, mask, scale=scale)
        for rows, slots, mask in self._prefills:
            q = query[rows].permute(1, 2, 0, 3)
            k, v = (
                cache.index_select(0, slots).transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1)
                for cache in (keys, values)
            )
            attended = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
            output[rows] = attended.permute(2, 0, 1, 3)
        return output.flatten(1, 2)


def _batches(spans: list[Span], most_tokens: int) -> Iterator[slice]:
    first = 0
    for row, span in enumerate(spans):
        if row > first and (row + 1 - first) * span.end > most_tokens:
            yield slice(first, row)
            first = row
    if spans:
        yield slice(first, len(spans))


def _decode_group(rows: slice, slots: list[torch.Tensor], like: torch.Tensor) -> _Group:
    padded = torch.nn.utils.rnn.pad_sequence(slots, batch_first=True, padding_value=-1)
    padding = padded < 0
    mask = None
    if padding.any():
        # Padding repeats a slot that has been written: masking would not hide a NaN in one that has not.
        padded = torch.where(padding, padded[:, :1], padded)
        mask = torch.zeros(padded.shape).masked_fill_(padding, -torch.inf)[:, None, None].to(like)
    return _Group(rows, padded.flatten().to(like.device), mask)


def _causal_mask(start: int, end: int, like: torch.Tensor) -> torch.Tensor:
    if like.is_cuda:
        return causal_lower_right(end - start, end)
    return like.new_full((end - start, end), -torch.inf).triu_(start + 1)
