"""Engine releases that turn a request into the same ids share a dialect, named after the first of them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from engine_adapters.profile import Engine, Version, parse_version

Family = Literal["vllm", "sglang"]


@dataclass(frozen=True, slots=True)
class Dialect:
    family: Family
    release: Version

    @property
    def name(self) -> str:
        return f"{self.family}-{'.'.join(map(str, self.release))}"


_FIRST_RELEASES: dict[Family, tuple[Version, ...]] = {
    "vllm": ((0, 10, 0), (0, 23, 0), (0, 28, 0), (0, 30, 0), (0, 31, 0)),
    "sglang": ((0, 5, 0), (0, 5, 12), (0, 5, 23)),
}
DIALECTS = {
    dialect.name: dialect
    for dialect in (Dialect(family, release) for family, firsts in _FIRST_RELEASES.items() for release in firsts)
}


@lru_cache(maxsize=256)
def dialect_name(engine: Engine, version: str | None) -> str:
    """Our own worker speaks the newest vLLM's dialect, whatever its version."""
    family: Family = "sglang" if engine == "sglang" else "vllm"
    release = parse_version(None if engine == "npu_worker" else version)
    firsts = _FIRST_RELEASES[family]
    return Dialect(family, max((first for first in firsts if first <= release), default=firsts[0])).name


def dialect_of(name: str) -> Dialect:
    """Whatever follows a "#" is the caller's own label. Raises KeyError for an unknown name."""
    return DIALECTS[name.partition("#")[0]]
