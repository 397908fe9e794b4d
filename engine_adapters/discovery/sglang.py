"""SGLang's routes. Its /server_info holds every launch argument."""

from collections.abc import Mapping
from typing import Any

from engine_adapters.discovery.addresses import EVENTS_PORT, MAX_RANKS, Endpoint, is_host
from engine_adapters.discovery.facts import EngineFacts, Publisher
from engine_adapters.discovery.fields import endpoint, flag, section, sections, text, whole
from engine_adapters.discovery.load import read_loads, read_metrics
from engine_adapters.discovery.vllm import publishers_from

ROUTES = ("/server_info", "/model_info", "/v1/loads", "/metrics")
OLDER_ROUTES = {"/server_info": "/get_server_info", "/model_info": "/get_model_info"}
_SERVER_INFO = ("/server_info", "/get_server_info")
_OWN_KEYS = {"model_path", "page_size", "kv_events", "disaggregation_mode"}


def recognises(replies: Mapping[str, bytes]) -> bool:
    """vLLM has a /server_info too, with other keys."""
    return any(_OWN_KEYS & section(replies.get(route)).keys() for route in _SERVER_INFO)


def read(facts: EngineFacts, replies: Mapping[str, bytes]) -> None:
    for route in _SERVER_INFO:
        if info := section(replies.get(route)):
            _server_info(facts, route, info)
    for route in (*_SERVER_INFO, "/model_info", "/get_model_info"):
        info = section(replies.get(route))
        name = text(info.get("served_model_name")) or text(info.get("model_path"))
        tokenizer = text(info.get("tokenizer_path")) or text(info.get("model_path"))
        facts.learn(route, tokenizer=tokenizer, served_names=(name,) if name else None)
    # /v1/loads is small and shows idle ranks, which /metrics does only once they have worked.
    if loads := read_loads(replies.get("/v1/loads", b"")).ranks:
        facts.learn("/v1/loads", load_route="/v1/loads", ranks=tuple(range(max(loads) + 1)))
    if b"sglang:" in replies.get("/metrics", b""):
        facts.learn("/metrics", load_route="/metrics", started=read_metrics(replies["/metrics"]).started)


def _server_info(facts: EngineFacts, route: str, info: dict[str, Any]) -> None:
    events = section(info.get("kv_events"))
    replicas, attention_ranks = whole(info.get("dp_size")), whole(info.get("attn_dp_size"))
    size = whole(events.get("dp_size")) or (replicas and replicas * (attention_ranks or 1))
    page = whole(info.get("page_size"))
    mode = info.get("disaggregation_mode")
    no_cache = flag(info.get("disable_radix_cache"))
    facts.learn(
        route,
        version=text(info.get("version")),
        ranks=tuple(range(size)) if size and size <= MAX_RANKS else None,
        block_size=whole(events.get("block_size")) or (page and page * (whole(info.get("dcp_size")) or 1)),
        capacity_tokens=whole(info.get("max_total_num_tokens")),
        max_model_len=whole(info.get("context_length")),
        prefix_caching=None if no_cache is None else not no_cache,
        reports_cached_tokens=flag(info.get("enable_cache_report")),
        role=mode if mode in ("prefill", "decode") else None,
        bootstrap_port=whole(info.get("disaggregation_bootstrap_port"), most=65535),
        output_parsers=bool(info["reasoning_parser"]) if "reasoning_parser" in info else None,
    )
    if "kv_events" not in info and "kv_events_config" not in info:
        return
    publishers = publishers_from(_base_publisher(events, section(info.get("kv_events_config"))), facts.ranks or (0,))
    for source in sections(events.get("sources")):
        rank, address = whole(source.get("dp_rank"), 0), endpoint(source.get("endpoint"))
        if rank is not None and rank in publishers and address:
            replay = publishers[rank].replay
            replay = endpoint(source.get("replay_endpoint")) or (replay and Endpoint(address.host, replay.port))
            publishers[rank] = Publisher(address, replay)
    facts.learn(route, publishers=publishers)
    if len(publishers) > 1 and (whole(info.get("nnodes")) or 1) > 1 and not events.get("sources"):
        facts.warnings.append("its ranks span several hosts; name them in kv_events.ranks")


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
