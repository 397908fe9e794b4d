"""The registry of engines. An engine is one file of this package, which defines `ADAPTER`, and its name in `_FILES`."""

from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from engine_adapters.engines.base import EngineAdapter
from engine_adapters.profile import EngineProfile, parse_version

_FILES = ("vllm", "sglang", "worker")

_ADAPTERS: list[EngineAdapter] = [import_module(f"{__name__}.{file}").ADAPTER for file in _FILES]
ENGINES = {adapter.name: adapter for adapter in _ADAPTERS}
DEFAULT_ENGINE = _ADAPTERS[0].name
"""What a server is taken for if it names no engine and none recognises it."""

if TYPE_CHECKING:
    Engine = str
else:
    # The config's checks, its JSON schema and the admin API all take their choices from this type.
    Engine = Literal[tuple(ENGINES)]


@lru_cache(maxsize=256)
def profile_of(engine: Engine, version: str | None) -> EngineProfile:
    return ENGINES[engine].profile(parse_version(version))


def engine_named_in(text: str) -> Engine:
    """For a name as another program spells it, such as "SGLang-prefill"."""
    return next((name for name in reversed(ENGINES) if name in text.lower()), DEFAULT_ENGINE)
