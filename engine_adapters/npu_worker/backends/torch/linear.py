"""Faster linear layers for decode steps on a CPU.

Given a few rows, BLAS spends much of a call repacking the weights. With the operands exchanged, oneDNN repacks the rows
and reads the weights once, where they lie. `python -m bench.worker throughput` shows the effect.
"""

from functools import partial

import torch

_FEW_ROWS = range(2, 33)
_LEAST_WEIGHTS = 1 << 19


def speed_up_linear_layers(model: torch.nn.Module) -> None:
    """Does nothing in a torch without the operator, which is not a public one."""
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    if not (has_onednn and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.bias is None and layer.weight.numel() >= _LEAST_WEIGHTS:
            layer.forward = partial(_linear, layer.weight)


def _linear(weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    width = inputs.shape[-1]
    if inputs.numel() // width not in _FEW_ROWS:
        return torch.nn.functional.linear(inputs, weight)
    rows = inputs.reshape(-1, width).contiguous()
    exchanged: torch.Tensor = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "")
    return exchanged.t().view(*inputs.shape[:-1], len(weight))
