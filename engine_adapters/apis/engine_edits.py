"""The changes that make a body mean to an engine what the client, and the operator, meant by it."""

from engine_adapters.apis.fields import REMOVE, Body, Edits
from engine_adapters.profile import RANK_HEADER, EngineProfile, PriorityOrder, Route

ROUTER_ONLY_FIELDS = frozenset(
    {
        "kv_transfer_params",
        "ec_transfer_params",
        "kv_hints",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "routed_dp_rank",
        "data_parallel_rank",
        "disagg_prefill_dp_rank",
    }
)
"""From a client, these would pick a rank or make an engine connect to a host of the client's choosing."""

ROUTER_ONLY_HEADERS = (RANK_HEADER.encode(), b"x-override-", b"x-sgl-supernode-peer")
"""The beginnings of header names that do the same."""

_ROUTER_ONLY_XARGS = frozenset({"kv_cache_report_mode", "kv_transfer_params", "ec_transfer_params"})
"""The first makes vLLM announce again the blocks that it reuses, so that they outlast their removal in the index."""


def without_router_fields(body: Body) -> Edits:
    edits: Edits = {}
    if not ROUTER_ONLY_FIELDS.isdisjoint(body):
        edits = {name: REMOVE for name in ROUTER_ONLY_FIELDS if body.get(name) is not None}
    if isinstance(xargs := body.get("vllm_xargs"), dict) and not _ROUTER_ONLY_XARGS.isdisjoint(xargs):
        edits["vllm_xargs"] = {name: value for name, value in xargs.items() if name not in _ROUTER_ONLY_XARGS}
    return edits


def engine_priority(order: PriorityOrder, priority: int) -> int:
    """Ours go lower first."""
    return -priority if order == "higher_first" else priority


def salt_edits(profile: EngineProfile, route: Route, salt: str, extra_key: object) -> Edits:
    """Where only `extra_key` keeps prompts apart, the salt goes in front of it, as that release's other routes do."""
    if route not in profile.salted_by_extra_key:
        return {}
    if isinstance(extra_key, list):
        return {"extra_key": [f"{salt}{each or ''}" for each in extra_key]}
    return {"extra_key": salt + extra_key if isinstance(extra_key, str) else salt}


def adapter_edits(profile: EngineProfile, route: Route, body: Body, base: str, adapter: str) -> Edits:
    """Clients may write an adapter in any engine's way. Given another's, an engine silently runs its base model."""
    if route not in profile.adapter_by_path and route not in profile.adapter_by_suffix:
        return {} if body.get("model") == adapter else {"model": adapter}
    edits: Edits = {}
    if route in profile.adapter_by_path and body.get("lora_path") != adapter:
        edits["lora_path"] = adapter
    # Whatever follows the first colon of "model" is taken for the adapter, in preference to `lora_path`.
    if route in profile.adapter_by_suffix or ":" in str(body.get("model")):
        edits["model"] = f"{base}:{adapter}"
    return edits
