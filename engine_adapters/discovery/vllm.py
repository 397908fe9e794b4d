"""vLLM's routes, which vllm-ascend and npu-worker serve too."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from engine_adapters.discovery.addresses import MAX_RANKS
from engine_adapters.discovery.facts import EngineFacts, Publisher
from engine_adapters.discovery.fields import endpoint, flag, number, section, sections, text, whole
from engine_adapters.discovery.load import read_metrics, samples
from engine_adapters.profile import HandoffKind

SERVER_INFO = "/server_info?config_format=json"
WORKER_INFO = "/worker_info"
ROUTES = ("/version", "/metrics", "/kv_event_sources", SERVER_INFO)

_HANDOFFS: dict[str, HandoffKind] = {
    "NixlConnector": "nixl",
    "MooncakeConnectorV1": "ascend_pull",
    "MooncakeLayerwiseConnector": "ascend_layerwise",
}


def read(facts: EngineFacts, replies: Mapping[str, bytes]) -> None:
    _worker_info(facts, section(replies.get(WORKER_INFO)))
    facts.learn("/version", version=text(section(replies.get("/version")).get("version")))
    _metrics(facts, replies.get("/metrics", b""))
    if replies.get("/kv_event_sources", b"").lstrip().startswith(b"{"):
        _event_sources(facts, section(replies["/kv_event_sources"]))
    _server_info(facts, section(section(replies.get(SERVER_INFO)).get("vllm_config")))


def _worker_info(facts: EngineFacts, info: dict[str, Any]) -> None:
    facts.learn(
        WORKER_INFO,
        role=info["role"] if info.get("role") in ("mixed", "prefill", "decode") else None,
        handoff=info["handoff"] if info.get("handoff") in get_args(HandoffKind) else None,
        group=text(info.get("group")),
        tokenizer=text(info.get("tokenizer")),
        started=number(info.get("started")),
    )


def _metrics(facts: EngineFacts, page: bytes) -> None:
    reading = read_metrics(page)
    caches = [labels for labels, _ in samples(page, b"vllm:cache_config_info")]
    # With --disable-log-stats or before the first step, some releases show only one of these two.
    ranks = set(reading.ranks) | {whole(labels.get("engine"), 0, MAX_RANKS - 1) for labels in caches}
    facts.learn(
        "/metrics",
        ranks=tuple(sorted(rank for rank in ranks if rank is not None)) or None,
        started=reading.started,
        load_route="/metrics" if reading.ranks else None,
    )
    if caches:
        _cache(facts, "/metrics", caches[0])


def _cache(facts: EngineFacts, route: str, cache: Mapping[str, Any]) -> None:
    block_size = whole(cache.get("effective_attention_block_size")) or whole(cache.get("block_size"))
    blocks = whole(cache.get("num_gpu_blocks"))
    # num_gpu_blocks is the sum over this port's ranks, whereas kv_cache_size_tokens is one rank's.
    from_blocks = blocks * block_size // len(facts.ranks or (0,)) if blocks and block_size else None
    facts.learn(
        route,
        block_size=block_size,
        capacity_tokens=whole(cache.get("kv_cache_size_tokens")) or from_blocks or None,
        prefix_caching=flag(cache.get("enable_prefix_caching")),
        hybrid=bool(whole(cache.get("sliding_window")) or whole(cache.get("mamba_block_size"))) or None,
    )


def _event_sources(facts: EngineFacts, sources: dict[str, Any]) -> None:
    by_rank = {rank: section(one) for key, one in sources.items() if (rank := whole(key, 0, MAX_RANKS - 1)) is not None}
    publishers = {rank: found for rank, source in by_rank.items() if (found := _publisher(facts, source))}
    if by_rank or not sources:
        facts.learn("/kv_event_sources", publishers=publishers, ranks=tuple(sorted(by_rank)) or None)


def _publisher(facts: EngineFacts, settings: dict[str, Any]) -> Publisher | None:
    if not settings or settings.get("enable_kv_cache_events") is False or settings.get("publisher") == "null":
        return None
    events = endpoint(settings.get("endpoint"))
    if events is None:
        facts.warnings.append("its event endpoint is not a fixed TCP address; start it with tcp://*:5557")
        return None
    return Publisher(events, endpoint(settings.get("replay_endpoint")))


def _server_info(facts: EngineFacts, config: dict[str, Any]) -> None:
    if not config:
        return
    route = "/server_info"
    model, parallel = section(config.get("model_config")), section(config.get("parallel_config"))
    parsers = section(config.get("structured_outputs_config") or config.get("decoding_config"))
    facts.learn(
        route,
        tokenizer=text(model.get("tokenizer")),
        max_model_len=whole(model.get("max_model_len")),
        ranks=_served_ranks(parallel),
        output_parsers=bool(parsers.get("reasoning_parser") or parsers.get("reasoning_backend")) if parsers else None,
    )
    _cache(facts, route, section(config.get("cache_config")))
    read_transfer(facts, section(config.get("kv_transfer_config")))
    if "kv_events_config" in config and facts.publishers is None:
        base = _publisher(facts, section(config["kv_events_config"]))
        facts.learn(route, publishers=publishers_from(base, facts.ranks or (0,)))
    local = whole(parallel.get("data_parallel_size_local"))
    hosts = {publisher.events.host for publisher in (facts.publishers or {}).values()}
    if local and local < len(facts.ranks or ()) and len(hosts) == 1:
        facts.warnings.append(f"only {local} of its ranks run on its own host; name the others' in kv_events.ranks")


def publishers_from(base: Publisher | None, ranks: Iterable[int]) -> dict[int, Publisher]:
    if base is None:
        return {}
    return {rank: Publisher(base.events.plus(rank), base.replay and base.replay.plus(rank)) for rank in ranks}


def _served_ranks(parallel: dict[str, Any]) -> tuple[int, ...] | None:
    size = whole(parallel.get("data_parallel_size"), most=MAX_RANKS)
    first = whole(parallel.get("data_parallel_rank"), 0, MAX_RANKS - 1) or 0
    if parallel.get("data_parallel_external_lb"):
        return (first,)
    if parallel.get("data_parallel_hybrid_lb"):
        return tuple(range(first, first + (whole(parallel.get("data_parallel_size_local"), most=MAX_RANKS) or 1)))
    return tuple(range(size)) if size else None


def read_transfer(facts: EngineFacts, transfer: dict[str, Any]) -> None:
    """Connectors that only offload blocks also call themselves producers, so only a hand-off gives a role."""
    nested = sections(section(transfer.get("kv_connector_extra_config")).get("connectors"))
    for connector in (transfer, *nested):
        if handoff := _HANDOFFS.get(str(connector.get("kv_connector"))):
            role = {"kv_producer": "prefill", "kv_consumer": "decode"}.get(str(connector.get("kv_role")))
            facts.learn("/server_info", handoff=handoff, role=role)
