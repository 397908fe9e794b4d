"""The device that the worker's tests run on: NPU_WORKER_TEST_DEVICE, else a GPU if there is one, else the CPU."""

import os

import torch

DEVICE = os.environ.get("NPU_WORKER_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.startswith("npu"):
    import torch_npu  # noqa: F401
