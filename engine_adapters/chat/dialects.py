"""Finds a dialect by its name, or by an engine's release. Each engine's file defines its own."""

from dataclasses import replace
from functools import lru_cache

from engine_adapters.chat.errors import RenderError
from engine_adapters.engines import ENGINES, Engine, worker
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import NEWEST, parse_version

DIALECTS = {dialect.name: dialect for adapter in ENGINES.values() for dialect in adapter.dialects}
_WITH_PARSER = {
    name: replace(dialect, reasoning_parser=True)
    for name, dialect in DIALECTS.items()
    if dialect.earlier_thinking.startswith("tagged")
}
DIALECTS |= {dialect.name: dialect for dialect in _WITH_PARSER.values()}
WORKER_DIALECT = worker.ADAPTER.dialect(NEWEST).name
_AS_TOKENIZED = "#tokenize"


@lru_cache(maxsize=256)
def dialect_name(engine: Engine, version: str | None, reasoning_parser: bool = False) -> str:
    dialect = ENGINES[engine].dialect(parse_version(version))
    return (_WITH_PARSER.get(dialect.name, dialect) if reasoning_parser else dialect).name


def as_tokenized(name: str) -> str:
    """The dialect in which we render as the engine's /tokenize does, which is not always as its chat route does."""
    return name + _AS_TOKENIZED


def dialect_of(name: str) -> Dialect:
    """Whatever follows a "#" is the caller's own label."""
    dialect = DIALECTS.get(name.partition("#")[0])
    if dialect is None:
        raise RenderError(f"unknown dialect {name!r}")
    if name.endswith(_AS_TOKENIZED) and not dialect.tokenize_uses_harmony:
        return replace(dialect, harmony_routes=frozenset())
    return dialect
