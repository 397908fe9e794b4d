"""What an engine release can do: the routes that it serves and how a request is pinned to one of its ranks."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Engine = Literal["vllm", "sglang", "npu_worker"]
Route = Literal["completions", "chat", "responses", "messages", "generate", "other"]
Role = Literal["mixed", "prefill", "decode"]
HandoffKind = Literal["nixl", "ascend_pull", "ascend_layerwise", "bootstrap"]
Version = tuple[int, int, int]

NEWEST: Version = (1 << 30, 0, 0)
RANK_HEADER = "x-data-parallel-rank"

_OPENAI: frozenset[Route] = frozenset({"completions", "chat", "responses", "messages"})


def parse_version(text: str | None) -> Version:
    """An unknown version, or a development build such as "0.0.0.dev1", counts as the newest release."""
    found = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", text or "")
    if found is None:
        return NEWEST
    version = (int(found[1]), int(found[2]), int(found[3] or 0))
    return version if version > (0, 1, 0) else NEWEST


@dataclass(frozen=True, slots=True)
class EngineProfile:
    routes: frozenset[Route]
    header_pinned: frozenset[Route]
    """Routes that obey RANK_HEADER."""
    body_pinned: frozenset[Route] = frozenset()
    """Routes that obey `pin_field` in the body."""
    pin_field: str = ""
    counts_duplicates: bool = True
    """Whether a block that was stored twice takes two removals to go."""
    default_handoff: HandoffKind = "nixl"

    def can_pin(self, route: Route) -> bool:
        return route in self.header_pinned or route in self.body_pinned


@lru_cache(maxsize=256)
def profile_of(engine: Engine, version: str | None) -> EngineProfile:
    release = parse_version(version)
    if engine == "sglang":
        return _sglang(release)
    if engine == "vllm":
        return _vllm(release)
    routes: frozenset[Route] = frozenset({"completions", "chat", "generate"})
    return EngineProfile(routes | {"other"}, header_pinned=routes)


def _vllm(release: Version) -> EngineProfile:
    pinned = _OPENAI if release >= (0, 35, 0) else _OPENAI - {"responses"}
    return EngineProfile(_OPENAI | {"other"}, header_pinned=pinned if release >= (0, 11, 1) else frozenset())


def _sglang(release: Version) -> EngineProfile:
    by_header = release >= (0, 5, 10)
    by_body: set[Route] = {"generate"}
    if (0, 5, 7) <= release < (0, 5, 10):
        by_body |= {"completions", "chat"}
    return EngineProfile(
        _OPENAI | {"generate", "other"},
        header_pinned=_OPENAI if by_header else frozenset(),
        body_pinned=frozenset(by_body),
        pin_field="routed_dp_rank" if by_header else "data_parallel_rank",
        counts_duplicates=False,
        default_handoff="bootstrap",
    )
