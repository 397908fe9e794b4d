"""Finds MindIE's config.json as MindIE does, and reads the few keys that the worker needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from engine_adapters.npu_worker.request import SetupError

Count = Annotated[int, Meta(ge=1)]


class Schedule(Struct, frozen=True, rename="camel"):
    """The `ScheduleConfig` of MindIE's config.json."""

    cache_block_size: Count = 128
    max_prefill_tokens: Count = 8192
    max_prefill_batch_size: Count = 50


class Deployment(Struct, frozen=True, rename="camel"):
    """The `ModelDeployConfig` of MindIE's config.json."""

    max_seq_len: Count | None = None


class Backend(Struct, frozen=True):
    """The `BackendConfig` of MindIE's config.json."""

    devices: list[list[Annotated[int, Meta(ge=0)]]] = msgspec.field(name="npuDeviceIds")
    """For each model instance."""
    schedule: Schedule = msgspec.field(name="ScheduleConfig")
    deployment: Deployment = msgspec.field(name="ModelDeployConfig", default=Deployment())


class _File(Struct, rename="pascal"):
    backend_config: Backend


def find_config(given: str | None, environment: Mapping[str, str]) -> Path:
    if path := given or environment.get("MIES_CONFIG_JSON_PATH"):
        return Path(path)
    if home := environment.get("MINDIE_LLM_HOME_PATH") or environment.get("MIES_INSTALL_PATH"):
        return Path(home, "conf", "config.json")
    raise SetupError("MindIE's config.json was not found: give --mindie-config, or source MindIE's set_env.sh")


def read_config(path: Path) -> Backend:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=_File).backend_config
    except OSError as error:
        raise SetupError(f"cannot read MindIE's config {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(f"{path}: {error}") from None
