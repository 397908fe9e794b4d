"""Chooses a rank's device."""

import importlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from engine_adapters.npu_worker.request import SetupError

_CPU_CACHE_BYTES = 2 << 30
_CACHE_SHARE = 0.8
"""Of an accelerator's memory that is free once the weights are loaded. The rest is for activations."""


@dataclass(frozen=True)
class Device:
    """The CPU or accelerator on which a rank computes."""

    kind: str
    place: torch.device
    api: Any = None
    """`torch.cuda` or `torch.npu`."""

    def synchronize(self) -> None:
        if self.api is not None:
            self.api.synchronize()

    def empty_cache(self) -> None:
        """Gives the driver the memory that torch keeps for reuse, so that other processes can have it."""
        if self.api is not None:
            self.api.set_device(self.place)  # Another thread would otherwise open the first device.
            self.api.empty_cache()

    def cache_bytes(self) -> int:
        if self.api is None:
            return _CPU_CACHE_BYTES
        self.api.empty_cache()
        return int(self.api.mem_get_info()[0] * _CACHE_SHARE)


def open_device(name: str, rank: int) -> Device:
    """Makes it the calling thread's device."""
    found = re.fullmatch(r"(auto|cpu)|(npu|cuda)(?::(\d{1,4}))?", name.strip().lower())
    if found is None:
        raise SetupError(f"--device must be auto, cpu, cuda, npu, cuda:K or npu:K, not {name!r}")
    kind = found[1] or found[2]
    if kind == "auto":
        kind = "npu" if find_spec("torch_npu") else "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        return Device(kind, torch.device("cpu"))
    if kind == "npu":
        _import_torch_npu()
    api = getattr(torch, kind)
    if not api.is_available():
        needs = "the Ascend driver and CANN" if kind == "npu" else "NVIDIA's driver and a CUDA build of torch"
        raise SetupError(f"torch sees no {kind} device: install {needs}, or pass --device cpu")
    index = int(found[3] or 0) + rank
    if index >= api.device_count():
        raise SetupError(f"rank {rank} needs {kind}:{index}, and torch sees {api.device_count()} device(s)")
    api.set_device(index)
    return Device(kind, place_of(kind, index), api)


def place_of(kind: str, index: int) -> torch.device:
    return torch.device(kind, index)


def cpu_threads(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, torch.get_num_threads()) // ranks)


def _import_torch_npu() -> None:
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            release = torch.__version__.split("+")[0]
            raise SetupError(f"--device npu needs torch_npu: pip install 'torch-npu=={release}.*'") from None
        cause = str(error).partition("\n")[0]
        raise SetupError(f"torch_npu does not load ({cause}): install CANN and source its set_env.sh") from None
