"""Finds a dialect by its name, or by an engine's release. Each engine's file defines its own."""

from functools import lru_cache

from engine_adapters.chat.errors import RenderError
from engine_adapters.engines import ENGINES, Engine, worker
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import NEWEST, parse_version

DIALECTS = {dialect.name: dialect for adapter in ENGINES.values() for dialect in adapter.dialects}
WORKER_DIALECT = worker.ADAPTER.dialect(NEWEST).name


@lru_cache(maxsize=256)
def dialect_name(engine: Engine, version: str | None) -> str:
    return ENGINES[engine].dialect(parse_version(version)).name


def dialect_of(name: str) -> Dialect:
    """Whatever follows a "#" is the caller's own label."""
    dialect = DIALECTS.get(name.partition("#")[0])
    if dialect is None:
        raise RenderError(f"unknown dialect {name!r}")
    return dialect
