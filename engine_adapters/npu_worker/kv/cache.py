"""The tensors of one cache, addressed by block. They are torch tensors on any device, or numpy arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from engine_adapters.extras import install_advice
from engine_adapters.npu_worker.kv.settings import SettingsError
from engine_adapters.npu_worker.kv.types import Layout


def runs(*block_lists: Sequence[int]) -> list[tuple[int, int]]:
    """(index, length) of each stretch over which every list counts up by one, so that it can move in one piece."""
    breaks = np.flatnonzero((np.diff(block_lists) != 1).any(axis=0)) + 1
    edges = [0, *breaks.tolist(), len(block_lists[0])]
    return [(start, end - start) for start, end in pairwise(edges) if end > start]


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise SettingsError(f"allocating a KV cache needs torch; {install_advice('worker')}") from None
    return torch


class Cache:
    """A set of K and V tensors, addressed by block, whose contents a manager can move.

    Tensor 2i is layer i's K and tensor 2i+1 its V. A contiguous cache is a row of slots of consecutive blocks.
    """

    def __init__(self, layout: Layout, layers: Sequence[tuple[Any, Any]], slots: int | None = None) -> None:
        self.tensors = [tensor for key, value in layers for tensor in (key, value)]
        if not self.tensors or not len(self.tensors[0]):
            raise ValueError("a cache needs at least one layer and one block")
        first = self.tensors[0]
        self.layout = layout
        self.layers = len(layers)
        self.num_blocks = len(first)
        self.block_bytes: int = first.nbytes // self.num_blocks
        self.device = _device_of(first)
        self._slots = slots
        for index, tensor in enumerate(self.tensors):
            self._check_tensor(f"layer {index // 2}'s {'KV'[index % 2]}", tensor)
        self.memory = [_bytes_of(tensor) for tensor in self.tensors] if self.device == "cpu" else None
        """The bytes of each tensor, where the CPU can address them."""

    @classmethod
    def zeros(cls, layout: Layout, layers: int, num_blocks: int, device: str, slots: int | None = None) -> "Cache":
        torch = _torch()
        shape = (num_blocks, layout.block_size, layout.kv_heads, layout.head_dim)

        def tensor() -> Any:
            return torch.zeros(shape, dtype=getattr(torch, layout.dtype), device=device)

        return cls(layout, [(tensor(), tensor()) for _ in range(layers)], slots)

    def layer(self, index: int) -> tuple[Any, Any]:
        """K and V, not copied: `[blocks, block_size, kv_heads, head_dim]`, or `[slots, tokens, ...]` if contiguous."""
        self.checked_layers(range(index, index + 1))
        key, value = self.tensors[2 * index : 2 * index + 2]
        shape = (self._slots or self.num_blocks, -1, self.layout.kv_heads, self.layout.head_dim)
        return key.reshape(shape), value.reshape(shape)

    def slot(self, index: int = 0, tokens: int | None = None) -> range:
        """The blocks of one slot, or those that hold its first `tokens` tokens. A paged cache is one slot."""
        slots = self._slots or 1
        size = self.num_blocks // slots
        count = size if tokens is None else -(-tokens // self.layout.block_size)
        if not (0 <= index < slots and 0 <= count <= size):
            raise ValueError(f"the cache has {slots} slots of {size * self.layout.block_size} tokens")
        return range(index * size, index * size + count)

    def checked_blocks(self, blocks: Sequence[int], *, written: bool = False) -> list[int]:
        checked = [int(block) for block in blocks]
        if checked and not (min(checked) >= 0 and max(checked) < self.num_blocks):
            raise ValueError(f"blocks must be in 0..{self.num_blocks - 1}")
        if written and len(set(checked)) < len(checked):
            raise ValueError("a destination block is named twice")
        return checked

    def checked_layers(self, layers: range | None) -> range:
        if layers is None:
            return range(self.layers)
        if not (layers.step == 1 and 0 <= layers.start < layers.stop <= self.layers):
            raise ValueError(f"{layers} is not a run of layers within 0..{self.layers - 1}")
        return layers

    def addresses(self) -> list[int]:
        return [each.ctypes.data if isinstance(each, np.ndarray) else each.data_ptr() for each in self.tensors]

    def synchronize(self) -> None:
        """Waits for the device's queued work, before something that bypasses its queue touches the memory."""
        if self.device != "cpu":
            getattr(_torch(), self.device.partition(":")[0]).synchronize(self.tensors[0].device)

    def read(self, tensor_index: int, blocks: list[int]) -> Any:
        """A copy in host memory."""
        picked = self.tensors[tensor_index][blocks]
        return picked if isinstance(picked, np.ndarray) else picked.cpu()

    def read_bytes(self, tensor_index: int, blocks: list[int]) -> memoryview:
        return _bytes_of(self.read(tensor_index, blocks))

    def write_bytes(self, tensor_index: int, blocks: list[int], data: bytearray) -> None:
        tensor = self.tensors[tensor_index]
        _assign(tensor, blocks, _torch().frombuffer(data, dtype=tensor.dtype).view(len(blocks), *tensor.shape[1:]))

    def copy_from(self, source: "Cache", source_blocks: list[int], blocks: list[int]) -> None:
        if source.layers != self.layers:
            raise ValueError(f"cannot copy {source.layers} layers into {self.layers}")
        for ours, theirs in zip(self.tensors, source.tensors, strict=True):
            _assign(ours, blocks, theirs[source_blocks])

    def drop_tensors(self) -> None:
        """Lets their memory be freed, whatever still refers to this cache. Its manager must have been closed."""
        self.tensors, self.memory = [], None

    def _check_tensor(self, name: str, tensor: Any) -> None:
        layout = self.layout
        wanted = ((self.num_blocks, layout.block_size, layout.kv_heads, layout.head_dim), layout.dtype, self.device)
        found = (tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), _device_of(tensor))
        if found != wanted:
            raise ValueError(f"{name} has shape, dtype and device {found}, not {wanted}")
        if not (tensor.flags.c_contiguous if isinstance(tensor, np.ndarray) else tensor.is_contiguous()):
            raise ValueError(f"{name} is not contiguous")


def _device_of(tensor: Any) -> str:
    return "cpu" if isinstance(tensor, np.ndarray) else str(tensor.device)


def _bytes_of(tensor: Any) -> memoryview:
    # By way of uint8, as numpy has no bfloat16.
    array = tensor if isinstance(tensor, np.ndarray) else tensor.view(_torch().uint8).numpy()
    return memoryview(array.reshape(-1).view(np.uint8).data)


def _assign(tensor: Any, blocks: list[int], values: Any) -> None:
    if isinstance(tensor, np.ndarray):
        tensor[blocks] = values if isinstance(values, np.ndarray) else values.cpu().numpy()
        return
    torch = _torch()
    # An engine's tensors may have been made in inference mode, which is per thread.
    with torch.inference_mode():
        tensor[blocks] = torch.as_tensor(values).to(tensor.device)
