"""vLLM, with its vllm-ascend plug-in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine_adapters.discovery.addresses import MAX_RANKS
from engine_adapters.discovery.facts import EngineFacts, Publisher, publishers_from
from engine_adapters.discovery.fields import endpoint, flag, section, sections, text, whole
from engine_adapters.discovery.load import MetricNames, read_metrics, samples
from engine_adapters.engines.base import ClearRefusal, EngineAdapter, Remedies, Replies
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import (
    OPENAI_ROUTES,
    PRIORITY_HEADER,
    EngineProfile,
    EventTraits,
    HandoffKind,
    Route,
    Version,
)

_SERVER_INFO = "/server_info?config_format=json"
_PRIORITY_ORDERS = {"priority": "lower_first", "fcfs": "none"}
_HANDOFFS: dict[str, HandoffKind] = {
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "MooncakeConnectorV1": "ascend_pull",
    "MooncakeConnectorV2": "ascend_pull",
    "MooncakeD2RHConnectorV1": "ascend_pull",
    "MooncakeHybridConnector": "ascend_pull",
    "MooncakeLayerwiseConnector": "ascend_layerwise",
}


# Each dialect is the one before it with a few changes.
_V10 = Dialect(
    "vllm",
    (0, 10, 0),
    reads_token_options=True,
    reads_request_template=True,
    tokenize_chat_keys=(
        *("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
        *("reasoning_effort", "response_format", "add_special_tokens", "chat_template", "documents"),
    ),
    tokenize_needs_kwargs=True,
    content_becomes_parts=True,
    keeps_part_extras=True,
    references_are_text=True,
    developer_has_tools=True,
    refusal_is_content=True,
    short_reasoning="preferred",
    tool_shape="name_first",
    call_keys=("id", "function", "type"),
    arguments_first=True,
    system_separator="",
    skips_billing_block=True,
    skips_empty_text=True,
    late_system="merged",
    tool_results="first_references_apart",
    thinking_sets="nothing",
    reads_first_part_only=True,
    continues_unfinished_item=True,
    responses_add_special_tokens=True,
    reads_enable_thinking=True,
    v4_efforts="top_only",
)
_V23 = replace(
    _V10,
    release=(0, 23, 0),
    folds_developer=True,
    defer_loading="if_set",
    responses_defer=True,
    harmony_routes=frozenset({"chat", "messages", "responses"}),
)
_V24 = replace(_V23, release=(0, 24, 0), late_system="if_accepted")
_V26 = replace(_V24, release=(0, 26, 0), namespace_separator="__")
_V28 = replace(
    _V26, release=(0, 28, 0), forgives_arguments=True, v4_thinks_by_default=True, v4_efforts="high_by_default"
)
_V31 = replace(
    _V28,
    release=(0, 31, 0),
    drops_billing_header=True,
    thinking_sets="effort",
    harmony_result_channel_first=True,
    v4_tools_on="first_system",
    v4_answers_system=True,
    v4_part_separator="\n\n",
)
_V32 = replace(
    _V31, release=(0, 32, 0), reads_tool_changes=True, custom_payload="The freeform text payload for this tool."
)
_V33 = replace(_V32, release=(0, 33, 0), tokenize_uses_harmony=True)
_V34 = replace(_V33, release=(0, 34, 0), tool_results="first", harmony_keeps_empty_reasoning=True)
_V35 = replace(_V34, release=(0, 35, 0), reads_tool_search=True)
_V36 = replace(
    _V35,
    release=(0, 36, 0),
    custom_payload="The text payload for this tool.",
    grammar_heading="The `input` argument must match this {} grammar:",
    full_custom_tools=True,
)

_FIRST_ROUTES: frozenset[Route] = frozenset({"completions", "chat"})


class Vllm(EngineAdapter):
    """The adapter for vLLM."""

    name = "vllm"
    discovery_routes: tuple[str, ...] = ("/version", "/metrics", "/kv_event_sources", _SERVER_INFO)
    dialects: tuple[Dialect, ...] = (_V10, _V23, _V24, _V26, _V28, _V31, _V32, _V33, _V34, _V35, _V36)
    # Blocks that a connector has offloaded would otherwise be loaded again.
    clear_cache_route = "/reset_prefix_cache?reset_external=true"
    metrics = MetricNames(
        rank_label="engine",
        running=b"vllm:num_requests_running",
        waiting=b"vllm:num_requests_waiting",
        usage=(b"vllm:kv_cache_usage_perc", b"vllm:gpu_cache_usage_perc"),
        counters=(b"vllm:prompt_tokens_total", b"vllm:generation_tokens_total"),
        awake=(b"vllm:engine_sleep_state", "sleep_state", "awake"),
    )
    remedies = Remedies(
        events="""start the engine with --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
        """"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'""",
        replay='add "replay_endpoint":"tcp://*:6667" to --kv-events-config',
        prefix_caching="start the engine with --enable-prefix-caching",
        cached_tokens="start the engine with --enable-prompt-tokens-details",
        pinning="use vLLM 0.11.1 or later, or give each rank a port with --data-parallel-external-lb",
        handoff="start both engines with the same connector in --kv-transfer-config",
    )

    def profile(self, release: Version) -> EngineProfile:
        pinned = OPENAI_ROUTES if release >= (0, 33, 0) else OPENAI_ROUTES - {"responses"}
        salted = OPENAI_ROUTES if release >= (0, 27, 0) else OPENAI_ROUTES - {"messages"}
        return EngineProfile(
            OPENAI_ROUTES | {"other"},
            header_pinned=pinned if release >= (0, 11, 1) else frozenset(),
            default_block_size=64 if release >= (0, 34, 0) else 16,
            events=EventTraits(
                shows_salt=release >= (0, 17, 0),
                names_adapter=release >= (0, 14, 0),
                offload_shows_scope=False,
                clear_keeps_offloaded=True,
            ),
            # Blocks enter the prefix cache when they are scheduled, and running requests are scheduled first.
            overlaps_slices=True,
            salted=salted | {"other"} if release >= (0, 20, 0) else salted,
            split=OPENAI_ROUTES if release >= (0, 19, 0) else _FIRST_ROUTES,
            omits_zero_cached=frozenset() if release >= (0, 24, 0) else _FIRST_ROUTES,
            priority_headers={"messages": PRIORITY_HEADER},
            sends_incomplete=release >= (0, 33, 0),
            chat_ids_field=("kv_transfer_params", "prompt_token_ids") if release >= (0, 30, 0) else (),
        )

    def read_facts(self, facts: EngineFacts, replies: Replies) -> None:
        facts.learn("/version", version=text(section(replies.get("/version")).get("version")))
        _metrics(facts, replies.get("/metrics", b""))
        if replies.get("/kv_event_sources", b"").lstrip().startswith(b"{"):
            _event_sources(facts, section(replies["/kv_event_sources"]))
        _server_info(facts, section(section(replies.get(_SERVER_INFO)).get("vllm_config")))

    def read_clear_reply(self, status: int, body: bytes) -> ClearRefusal | None:
        if status == 404:
            return ClearRefusal("it has no /reset_prefix_cache; start the engine with VLLM_SERVER_DEV_MODE=1")
        if status == 200 and section(body).get("success") is False:
            return ClearRefusal("blocks are still in use, or its back end or KV connector cannot clear", is_busy=True)
        return super().read_clear_reply(status, body)


ADAPTER = Vllm()


def _metrics(facts: EngineFacts, page: bytes) -> None:
    reading = read_metrics(page, Vllm.metrics)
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
    scheduler = section(config.get("scheduler_config"))
    parsers = section(config.get("structured_outputs_config") or config.get("decoding_config"))
    facts.learn(
        route,
        tokenizer=text(model.get("tokenizer")),
        max_model_len=whole(model.get("max_model_len")),
        max_running=whole(scheduler.get("max_num_active_seqs")) or whole(scheduler.get("max_num_seqs")),
        ranks=_served_ranks(parallel),
        priority_order=_PRIORITY_ORDERS.get(str(section(config.get("scheduler_config")).get("policy"))),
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
