"""The memory behind the block manager's blocks."""

import math

import torch

from engine_adapters.npu_worker.backends.torch.device import Device
from engine_adapters.npu_worker.backends.torch.model import Model
from engine_adapters.npu_worker.core.blocks import Copy
from engine_adapters.npu_worker.request import SetupError
from engine_adapters.npu_worker.settings import Settings

_NPU_ALIGNMENT_BYTES = 2 << 20
"""Ascend's transfer engines register only buffers that start on such a boundary."""


class KvPool:
    """The K and V tensors of a rank's blocks, on the device and in host memory."""

    def __init__(self, settings: Settings, model: Model, device: Device) -> None:
        self.block_size = settings.block_size
        block_shape = (settings.block_size, model.kv_heads, model.head_dim)
        block_bytes = 2 * model.layers * math.prod(block_shape) * model.dtype.itemsize
        self.num_blocks = settings.num_blocks or max(1, device.cache_bytes() // block_bytes)
        try:
            self._device = _allocate(2 * model.layers, (self.num_blocks, *block_shape), model.dtype, device)
            self._host = torch.empty(
                (settings.host_blocks, 2 * model.layers, *block_shape),
                dtype=model.dtype,
                pin_memory=device.place.type != "cpu" and settings.host_blocks > 0,
            )
        except RuntimeError as error:
            raise SetupError(
                f"no memory for {self.num_blocks} + {settings.host_blocks} KV blocks of {block_bytes} bytes: "
                "lower --num-blocks or --host-blocks"
            ) from error
        self.layers = [(self._device[2 * layer], self._device[2 * layer + 1]) for layer in range(model.layers)]
        """K and V, each [blocks, block size, KV heads, head size]."""
        self.by_slot = [(key.flatten(0, 1), value.flatten(0, 1)) for key, value in self.layers]
        """The same memory as [token slots, KV heads, head size]."""

    def copy(self, copies: list[Copy]) -> None:
        for to_host, device_block, host_block in copies:
            if to_host:
                self._host[host_block].copy_(self._device[:, device_block])
            else:
                self._device[:, device_block].copy_(self._host[host_block])


def _allocate(tensors: int, shape: tuple[int, ...], dtype: torch.dtype, device: Device) -> torch.Tensor:
    size = math.prod(shape)
    unit = _NPU_ALIGNMENT_BYTES // dtype.itemsize if device.kind == "npu" else 1
    stride = -(-size // unit) * unit
    # On a CPU, pages that are never written cost nothing. An NPU's kernels read whole blocks, so they must be finite.
    make = torch.empty if device.kind == "cpu" else torch.zeros
    flat = make(tensors * stride + unit - 1, dtype=dtype, device=device.place)
    start = -(flat.data_ptr() // dtype.itemsize) % unit
    return flat[start : start + tensors * stride].view(tensors, stride)[:, :size].view(tensors, *shape)
