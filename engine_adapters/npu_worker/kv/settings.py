"""The JSON object of `npu-worker --kv-transfer-config`."""

import os
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct, field

from engine_adapters.discovery.addresses import is_wildcard

SECRET_VARIABLE = "NPU_WORKER_TRANSFER_KEY"

_INT32_MAX = (1 << 31) - 1
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(min_length=1)]


class SettingsError(ValueError):
    """The manager cannot start as configured. The message is one line that says what to change."""


class MooncakeSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `mooncake` member of --kv-transfer-config."""

    protocol: Literal["tcp", "rdma", "ascend"] = "tcp"
    devices: str = ""


class DatadistSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `llm_datadist` member of --kv-transfer-config. The rank is added to its ids and its port."""

    cluster_id: Annotated[int, Meta(ge=0, le=1 << 62)] | None = None
    device_id: Annotated[int, Meta(ge=0, le=1 << 16)] = 0
    port: Annotated[int, Meta(ge=1, le=65535)] = 26000
    sync_kv_timeout_ms: Annotated[int, Meta(ge=1, le=_INT32_MAX)] = 30_000
    link_timeout_ms: Annotated[int, Meta(ge=1, le=_INT32_MAX)] = 5000
    link_total_seconds: Annotated[int, Meta(ge=0, le=(1 << 32) - 1)] | None = None
    link_retry_count: Annotated[int, Meta(ge=1, le=100)] | None = None
    mem_utilization: Annotated[float, Meta(ge=0, le=1)] = 0.95
    rdma_traffic_class: Annotated[int, Meta(ge=0, le=255, multiple_of=4)] | None = None
    rdma_service_level: Annotated[int, Meta(ge=0, le=7)] | None = None
    local_comm_res: str = ""
    options: dict[str, str] = field(default_factory=dict)
    """Further raw options. Those generated from the keys above win."""


class TransferSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which transport moves KV, and the address at which peers reach this manager."""

    transport: Literal["tcp", "mooncake", "llm_datadist"] = "tcp"
    host: Text = "127.0.0.1"
    port: Port = 0
    advertise_host: Text | None = None
    """This machine as peers reach it. Default: `host`."""
    mooncake: MooncakeSettings = MooncakeSettings()
    llm_datadist: DatadistSettings = field(default_factory=DatadistSettings)

    def __post_init__(self) -> None:
        if self.advertise_host is None and is_wildcard(self.host):
            raise SettingsError(f'peers cannot dial {self.host}: set "advertise_host" to this machine\'s address')

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(text.lstrip("\ufeff").strip() or "{}", type=cls)
        except msgspec.DecodeError as error:
            raise SettingsError(f"--kv-transfer-config: {error}") from None

    @property
    def public_host(self) -> str:
        return self.advertise_host or self.host


def secret_from_environment() -> str:
    return os.environ.get(SECRET_VARIABLE, "").strip()


def checked_settings(settings: TransferSettings) -> TransferSettings:
    """Settings that were made in Python, and not parsed, have not yet been held to their annotations."""
    try:
        return msgspec.convert(msgspec.to_builtins(settings), TransferSettings)
    except msgspec.ValidationError as error:
        raise SettingsError(f"bad transfer setting: {error}") from None
