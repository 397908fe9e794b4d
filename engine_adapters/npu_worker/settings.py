"""The engine's settings. Most are flags of `npu-worker` under the same name."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from engine_adapters.npu_worker.core.cost import CostModel
from engine_adapters.npu_worker.request import SetupError
from engine_adapters.profile import Role

MAX_LEASE_SECONDS = 900

_Count = Annotated[int, Meta(ge=1)]


class Settings(Struct, frozen=True, kw_only=True):
    """The model, back end, cache and limits of an engine."""

    model: str
    """A folder or a hub name."""
    tokenizer: str | None = None
    chat_template: str | None = None
    backend: Literal["torch", "mindie", "timed"] = "torch"
    device: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    role: Role = "mixed"
    dp_size: _Count = 1
    block_size: _Count = 128
    num_blocks: _Count | None = None
    host_blocks: Annotated[int, Meta(ge=0)] = 0
    max_model_len: _Count | None = None
    max_num_seqs: _Count = 256
    max_num_batched_tokens: _Count | None = None
    max_queued: _Count = 4096
    serial_prefill: bool = False
    long_prefill_token_threshold: Annotated[int, Meta(ge=0)] = 0
    cost: CostModel = CostModel()
    speed: Annotated[float, Meta(gt=0)] = 1.0
    steps_per_token: _Count = 1
    handoff: Literal["pull", "push"] = "pull"
    kv_transfer_config: str | None = None
    """JSON. A `mixed` worker takes part in hand-offs only if this is given."""
    kv_lease_seconds: Annotated[float, Meta(gt=0, le=MAX_LEASE_SECONDS)] = 30.0
    mindie_config: str | None = None
    threads: _Count | None = None

    def check(self) -> None:
        try:
            msgspec.convert(msgspec.structs.asdict(self), Settings)
        except msgspec.ValidationError as error:
            raise SetupError(f"bad setting: {error}") from None
        if self.backend == "mindie" and (self.role != "mixed" or self.kv_transfer_config is not None):
            raise SetupError("the mindie back end has no hand-offs: leave out --role and --kv-transfer-config")
