"""KV caches under keys and leases, and their transfer between processes. docs/kv-transfer.md is the manual."""

from engine_adapters.npu_worker.kv.cache import Cache
from engine_adapters.npu_worker.kv.client import Push, Transfer
from engine_adapters.npu_worker.kv.manager import KvManager
from engine_adapters.npu_worker.kv.settings import SettingsError, TransferSettings
from engine_adapters.npu_worker.kv.types import Layout, Mismatch, Outcome, Peer, TransferError, Usage

__all__ = [
    "Cache",
    "KvManager",
    "Layout",
    "Mismatch",
    "Outcome",
    "Peer",
    "Push",
    "SettingsError",
    "Transfer",
    "TransferError",
    "TransferSettings",
    "Usage",
]
