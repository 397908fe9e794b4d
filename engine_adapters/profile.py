"""The types in which an engine's file says what each of its releases can do."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

Route = str
"""The `route` of a client API in `engine_adapters.apis`; "other" for those that generate no text."""
Role = Literal["mixed", "prefill", "decode"]
HandoffKind = Literal["nixl", "ascend_pull", "ascend_layerwise", "bootstrap"]
PriorityOrder = Literal["none", "lower_first", "higher_first"]
Version = tuple[int, int, int]

NEWEST: Version = (1 << 30, 0, 0)
RANK_HEADER = "x-data-parallel-rank"
PRIORITY_HEADER = b"x-vllm-priority"
"""On vLLM it overrides the priority in the body."""

UNNAMED_ADAPTER = "\0unnamed"
"""Stands for any adapter of a release whose events give only a number that is local to the server."""

OPENAI_ROUTES: frozenset[Route] = frozenset({"completions", "chat", "responses", "messages"})


def parse_version(text: str | None) -> Version:
    """An unknown version, or a development build such as "0.0.0.dev1", counts as the newest release."""
    found = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", text or "")
    if found is None:
        return NEWEST
    version = (int(found[1]), int(found[2]), int(found[3] or 0))
    return version if version > (0, 1, 0) else NEWEST


class EventTraits(Struct, frozen=True):
    """What one release's KV events tell about a block."""

    chained: bool = True
    """Whether parents are given, without which the events are of no use."""
    shows_salt: bool = True
    names_adapter: bool = True
    marks_adapter: bool = True
    offload_shows_scope: bool = True
    """Whether a store in a slower tier repeats the block's salt, adapter and images."""
    clear_keeps_offloaded: bool = False
    """Whether AllBlocksCleared may leave the slower tiers as they were."""

    def visible(self, adapter: str | None, salt: str | None) -> tuple[str | None, str | None]:
        """The adapter and salt under which a request's blocks will be announced."""
        if adapter is not None and not self.names_adapter:
            adapter = UNNAMED_ADAPTER if self.marks_adapter else None
        return adapter, salt if self.shows_salt else None


@dataclass(frozen=True, slots=True)
class EngineProfile:
    """What one release of an engine can do."""

    routes: frozenset[Route]
    header_pinned: frozenset[Route]
    """Routes that obey RANK_HEADER."""
    body_pinned: frozenset[Route] = frozenset()
    """Routes that obey `pin_field` in the body."""
    pin_field: str = ""
    counts_duplicates: bool = True
    """Whether a block that was stored twice takes two removals to go."""
    default_handoff: HandoffKind = "nixl"
    default_block_size: int = 16
    events: EventTraits = field(default_factory=EventTraits)
    idle_health_route: str | None = None
    """Probed in place of /health while the engine is idle, if /health would then make it generate."""
    overlaps_slices: bool = False
    """Whether a prefill slice may be sent while the one before still runs, without being computed twice."""

    salted: frozenset[Route] = frozenset()
    """Routes that obey `cache_salt`."""
    salted_by_extra_key: frozenset[Route] = frozenset()
    """Routes that ignore `cache_salt`, but keep prompts apart by `extra_key`."""
    split: frozenset[Route] = frozenset()
    """Routes that obey the fields of a hand-off from prefill to decode."""
    names_prefill_rank: bool = False
    """Whether both legs of a bootstrap hand-off take `disagg_prefill_dp_rank`."""
    adapter_by_path: frozenset[Route] = frozenset()
    """Routes that take an adapter from `lora_path`. By default it is named in `model`."""
    adapter_by_suffix: frozenset[Route] = frozenset()
    """Routes that take an adapter from `model` only in the form "base:adapter"."""
    ignores_adapter: frozenset[Route] = frozenset()
    """Routes that run the base model whichever adapter is asked for."""
    omits_zero_cached: frozenset[Route] = frozenset()
    """Routes whose usage has a count of cached tokens only if it is above zero."""
    priority_headers: Mapping[Route, bytes] = field(default_factory=dict)
    """Routes that take a priority only from a header, with its name."""
    sends_incomplete: bool = False
    """Whether a response that reaches its limit ends with `response.incomplete`, and not `response.completed`."""
    chat_ids_field: tuple[str, ...] = ()
    """The keys, outermost first, under which a chat completion takes its prompt as token ids; empty if it does not."""
    own_sampling_defaults: Mapping[Route, Mapping[str, float]] = field(default_factory=dict)
    """Routes whose sampling defaults differ from those of completions: the model's, or failing those, these."""

    def can_pin(self, route: Route) -> bool:
        return route in self.header_pinned or route in self.body_pinned
