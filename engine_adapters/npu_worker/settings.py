"""The engine's settings. Most are flags of `npu-worker` under the same name."""

from typing import Literal

from msgspec import Struct

from engine_adapters.npu_worker.core.cost import CostModel


class Settings(Struct, frozen=True, kw_only=True):
    model: str
    """A folder or a hub name."""
    tokenizer: str | None = None
    chat_template: str | None = None
    backend: Literal["torch", "mindie", "timed"] = "torch"
    device: str = "auto"
    dtype: str = "auto"
    role: Literal["mixed", "prefill", "decode"] = "mixed"
    dp_size: int = 1
    block_size: int = 128
    num_blocks: int | None = None
    host_blocks: int = 0
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    max_queued: int = 4096
    serial_prefill: bool = False
    cost: CostModel = CostModel()
    speed: float = 1.0
    handoff: Literal["pull", "push"] = "pull"
    kv_transfer_config: str | None = None
    """JSON. A `mixed` worker takes part in hand-offs only if this is given."""
    kv_lease_seconds: float = 30.0
    mindie_config: str | None = None
    threads: int | None = None
