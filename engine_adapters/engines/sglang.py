"""SGLang. Its /server_info holds every launch argument."""

from dataclasses import replace
from typing import Any

from engine_adapters.discovery.addresses import EVENTS_PORT, MAX_RANKS, Endpoint, is_host
from engine_adapters.discovery.facts import EngineFacts, Publisher, publishers_from
from engine_adapters.discovery.fields import endpoint, flag, number, section, sections, text, whole
from engine_adapters.discovery.load import LoadReading, MetricNames, rank_reading, read_metrics
from engine_adapters.engines.base import ClearRefusal, EngineAdapter, Remedies, Replies
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import NEWEST, OPENAI_ROUTES, EngineProfile, EventTraits, PriorityOrder, Route, Version

_SERVER_INFO = ("/server_info", "/get_server_info")
_OWN_KEYS = {"model_path", "page_size", "kv_events", "disaggregation_mode"}

# Each dialect is the one before it with a few changes.
_S0 = Dialect(
    "sglang",
    (0, 5, 0),
    reads_chat_ids=True,
    template_options="kwargs_win",
    part_separator=" ",
    parts_test="mentions_media",
    lowercases_roles=True,
    reopens_final_assistant=True,
    tool_shape="bare",
    tools_follow_choice=True,
    retries_tool_shape=True,
    call_keys=("id", "index", "type", "function"),
    drops_user_name=True,
    late_system="merged",
    late_system_is_turn=True,
    earlier_thinking="dropped",
    describes_every_tool=True,
    messages_strict="ignored",
    defers_on_wrapper=True,
    joins_assistant_texts=True,
    joins_output_parts=True,
    responses_developer="system",
    gathers_system="always",
    default_effort="medium",
    responses_forgive_arguments=True,
    responses_strict_false=True,
    harmony_routes=frozenset({"responses"}),
    harmony_items="plain",
    v32_tools_on_leading_system=True,
    v4_efforts="by_checkpoint",
    v4_tools_on="leading_system",
    v4_part_separator=" ",
    v4_result_separator=" ",
)
_S12 = replace(
    _S0,
    release=(0, 5, 12),
    tool_shape="description_first",
    # Without `add_generation_prompt`: the chat route ignores it, but /tokenize renders differently when it is there.
    tokenize_chat_keys=(
        *("messages", "tools", "continue_final_message", "chat_template_kwargs", "reasoning_effort"),
        *("response_format", "tool_choice", "reasoning", "thinking"),
    ),
)
_S13 = replace(_S12, release=(0, 5, 13), defer_loading="always")
_S17 = replace(
    _S13,
    release=(0, 5, 17),
    sets_low_effort=True,
    late_system="if_printed",
    reads_search_results=True,
    earlier_thinking="tagged",
)
_S20 = replace(
    _S17,
    release=(0, 5, 20),
    reads_phase=True,
    responses_developer="labelled",
    packed_reasoning_prefix="sglang-reasoning-v1.",
    custom_payload="The freeform text payload for this tool.",
    grammar_heading="The payload must conform to this {} grammar:",
)
_S22 = replace(_S20, release=(0, 5, 22), gathers_system="if_needed")
_S23 = replace(
    _S22,
    release=(0, 5, 23),
    tool_shape="as_sent",
    messages_strict="default_false",
    v4_efforts="medium_as_high",
    v4_part_separator="\n\n",
    v4_result_separator="\n\n",
    v4_native=True,
)
_S100 = replace(
    _S23,
    release=(1, 0, 0),
    short_reasoning="fallback",
    keeps_reasoned_final=True,
    defer_loading="if_set",
    tags_late_system=True,
    clears_system=True,
    earlier_thinking="tagged_unless_read",
    describes_every_tool=False,
)

_ROUTES: frozenset[Route] = OPENAI_ROUTES | {"generate", "other"}
_NEVER = (NEWEST[0] + 1, 0, 0)


class Sglang(EngineAdapter):
    """The adapter for SGLang."""

    name = "sglang"
    discovery_routes = ("/server_info", "/model_info", "/v1/loads", "/metrics")
    older_routes = {"/server_info": "/get_server_info", "/model_info": "/get_model_info"}  # noqa: RUF012
    recognised_by = "/server_info"
    dialects = (_S0, _S12, _S13, _S17, _S20, _S22, _S23, _S100)
    clear_cache_route = "/flush_cache"
    metrics = MetricNames(
        rank_label="dp_rank",
        running=b"sglang:num_running_reqs",
        waiting=b"sglang:num_queue_reqs",
        usage=(b"sglang:token_usage",),
        counters=(b"sglang:prompt_tokens_total", b"sglang:generation_tokens_total"),
    )
    remedies = Remedies(
        events="""start the engine with --kv-events-config '{"publisher":"zmq","""
        """"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'""",
        replay='add "replay_endpoint":"tcp://*:6667" to --kv-events-config',
        prefix_caching="start the engine without --disable-radix-cache",
        cached_tokens="start the engine with --enable-cache-report",
        pinning="use SGLang 0.5.10 or later; on prefill, keep --load-balance-method follow_bootstrap_room",
        handoff="set --disaggregation-mode on both, and let decode reach --disaggregation-bootstrap-port",
    )

    def profile(self, release: Version) -> EngineProfile:
        def since(**firsts: Version) -> frozenset[Route]:
            """The routes that have a feature in this release, given the first release in which each had it."""
            return frozenset(route for route in _ROUTES if release >= firsts.get(route, _NEVER))

        by_header, names_adapter = release >= (0, 5, 10), release >= (0, 5, 22)
        always, salts = (0, 0, 0), (0, 5, 3)
        salted = since(completions=salts, chat=salts, responses=salts, generate=(0, 5, 18), messages=(1, 0, 0))
        pinned = since(completions=(0, 5, 10), chat=(0, 5, 10), messages=(0, 5, 10), responses=(0, 5, 20))
        omitted_zero = since(completions=always, chat=always) if release < (0, 5, 22) else frozenset()
        return EngineProfile(
            _ROUTES,
            header_pinned=pinned,
            body_pinned=since(generate=always, completions=(0, 5, 7), chat=(0, 5, 7)) - pinned,
            pin_field="routed_dp_rank" if by_header else "data_parallel_rank",
            counts_duplicates=False,
            default_handoff="bootstrap",
            default_block_size=1,
            idle_health_route="/ready" if release >= (0, 5, 20) else "/v1/models",
            events=EventTraits(
                chained=release >= (0, 5, 7),
                shows_salt=release >= (0, 5, 18),
                names_adapter=names_adapter,
                marks_adapter=names_adapter,
            ),
            # A prompt enters the cache once its result is processed, and by then the next batch has been chosen.
            overlaps_slices=False,
            salted=salted,
            salted_by_extra_key=since(generate=salts) - salted,
            split=since(completions=always, chat=always, generate=always, responses=(0, 5, 20), messages=(0, 5, 22)),
            names_prefill_rank=by_header,
            adapter_by_path=frozenset({"completions", "chat", "generate", "other"}),
            adapter_by_suffix=frozenset({"messages"}),
            ignores_adapter=frozenset({"responses"}),
            omits_zero_cached=omitted_zero | since(messages=(0, 5, 17)),
            sends_incomplete=release >= (0, 5, 20),
            chat_ids_field=("input_ids",) if release >= (0, 5, 23) else (),
            own_sampling_defaults={"chat": {}, "messages": {}, "responses": {"temperature": 0.7}},
        )

    def recognises(self, replies: Replies) -> bool:
        """vLLM has a /server_info too, with other keys."""
        return any(_OWN_KEYS & section(replies.get(route)).keys() for route in _SERVER_INFO)

    def read_facts(self, facts: EngineFacts, replies: Replies) -> None:
        for route in _SERVER_INFO:
            if info := section(replies.get(route)):
                _server_info(facts, route, info)
        for route in (*_SERVER_INFO, "/model_info", "/get_model_info"):
            info = section(replies.get(route))
            name = text(info.get("served_model_name")) or text(info.get("model_path"))
            tokenizer = text(info.get("tokenizer_path")) or text(info.get("model_path"))
            facts.learn(route, tokenizer=tokenizer, served_names=(name,) if name else None)
        # /v1/loads is small and shows idle ranks, which /metrics does only once they have worked.
        if loads := _read_loads(replies.get("/v1/loads", b"")).ranks:
            facts.learn("/v1/loads", load_route="/v1/loads", ranks=tuple(range(max(loads) + 1)))
        if b"sglang:" in replies.get("/metrics", b""):
            facts.learn(
                "/metrics", load_route="/metrics", started=read_metrics(replies["/metrics"], self.metrics).started
            )

    def read_clear_reply(self, status: int, body: bytes) -> ClearRefusal | None:
        """It gives only its first rank's answer, so the caller must know that the others are idle."""
        if status == 400:
            return ClearRefusal("it still has running or waiting requests, or is flushing already", is_busy=True)
        if status in (401, 403):
            return ClearRefusal(f"/flush_cache answered {status}; it wants --admin-api-key if set, or else --api-key")
        return super().read_clear_reply(status, body)

    def read_load(self, route: str, body: bytes) -> LoadReading:
        return _read_loads(body) if route == "/v1/loads" else super().read_load(route, body)


ADAPTER = Sglang()


def _read_loads(body: bytes) -> LoadReading:
    ranks, prefilled = {}, []
    for load in sections(section(body).get("loads")):
        # /health waits for some reply's next token, so during a long prefill only this count shows that it is alive.
        if (tokens := whole(load.get("total_prefill_uncached_tokens"), 0)) is not None:
            prefilled.append(tokens)
        used, capacity = whole(load.get("num_used_tokens"), 0), whole(load.get("max_total_num_tokens"))
        usage = used / capacity if used is not None and capacity else None
        ranks[whole(load.get("dp_rank"), 0, MAX_RANKS - 1) or 0] = rank_reading(
            load.get("num_running_reqs"), load.get("num_waiting_reqs"), number(load.get("token_usage", usage))
        )
    return LoadReading(ranks, sum(prefilled) if prefilled else None)


def _server_info(facts: EngineFacts, route: str, info: dict[str, Any]) -> None:
    events = section(info.get("kv_events"))
    replicas, attention_ranks = whole(info.get("dp_size")), whole(info.get("attn_dp_size"))
    size = whole(events.get("dp_size")) or (replicas and replicas * (attention_ranks or 1))
    page = whole(info.get("page_size"))
    mode = info.get("disaggregation_mode")
    rank_state = next(iter(sections(info.get("internal_states"))), {})
    no_cache = flag(info.get("disable_radix_cache"))
    facts.learn(
        route,
        version=text(info.get("version")),
        ranks=tuple(range(size)) if size and size <= MAX_RANKS else None,
        block_size=whole(events.get("block_size")) or (page and page * (whole(info.get("dcp_size")) or 1)),
        capacity_tokens=whole(info.get("max_total_num_tokens")),
        max_running=whole(rank_state.get("effective_max_running_requests_per_dp")),
        step_tokens=whole(info.get("chunked_prefill_size")),
        max_model_len=whole(info.get("context_length")),
        prefix_caching=None if no_cache is None else not no_cache,
        reports_cached_tokens=flag(info.get("enable_cache_report")),
        uses_model_sampling=info.get("sampling_defaults") != "openai",
        role=mode if mode in ("prefill", "decode") else None,
        bootstrap_port=whole(info.get("disaggregation_bootstrap_port"), most=65535),
        priority_order=_priority_order(info),
        output_parsers=bool(info["reasoning_parser"]) if "reasoning_parser" in info else None,
        parses_tools=bool(info["tool_call_parser"]) if "tool_call_parser" in info else None,
    )
    if "kv_events" not in info and "kv_events_config" not in info:
        return
    publishers = publishers_from(_base_publisher(events, section(info.get("kv_events_config"))), facts.ranks or (0,))
    facts.learn(route, publishers=publishers)
    if len(publishers) > 1 and (whole(info.get("nnodes")) or 1) > 1:
        facts.warnings.append("its ranks span several hosts; name them in kv_events.ranks")


def _priority_order(info: dict[str, Any]) -> PriorityOrder | None:
    if not (enabled := flag(info.get("enable_priority_scheduling"))):
        return None if enabled is None else "none"
    return "lower_first" if flag(info.get("schedule_low_priority_values_first")) else "higher_first"


def _base_publisher(events: dict[str, Any], launch: dict[str, Any]) -> Publisher | None:
    replay = endpoint(launch.get("replay_endpoint"))
    if port := whole(events.get("endpoint_port_base"), most=65535):
        host = str(events.get("endpoint_host")).strip("[]") if events.get("endpoint_host") else "*"
        host = host if is_host(host) else "*"
        if replay_port := whole(events.get("replay_endpoint_port_base"), most=65535):
            replay = Endpoint(replay.host if replay else host, replay_port)
        return Publisher(Endpoint(host, port), replay)
    address = endpoint(launch.get("endpoint", f"tcp://*:{EVENTS_PORT}"))
    return Publisher(address, replay) if address and launch.get("publisher") == "zmq" else None
