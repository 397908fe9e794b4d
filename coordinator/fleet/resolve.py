"""Settings and discovered facts become an Instance. Settings win, then the engine's word, then convention."""

from dataclasses import dataclass
from typing import TypeVar

from coordinator.config.schema import InstanceConfig, KvEvents, RankRange
from coordinator.config.urls import base_url, instance_id, url_host
from coordinator.core.fleet import BOOTSTRAP_PORT, EventSource, Instance, Rank
from engine_adapters.chat.dialects import dialect_name
from engine_adapters.discovery.addresses import EVENTS_PORT, REPLAY_PORT, Endpoint, is_loopback, is_wildcard
from engine_adapters.discovery.facts import EngineFacts, Publisher
from engine_adapters.engines import DEFAULT_ENGINE, Engine, profile_of
from engine_adapters.remedies import REMEDIES

T = TypeVar("T")

CONFIGURED = "config"
ASSUMED = "default"
_QUIET_OVERRIDES = ("version", "block_size")
"""A version is set in order to differ. The conductor warns of a wrong block size, and goes by the events."""


@dataclass(frozen=True)
class Resolution:
    """An instance's final settings, where each came from, and what looks wrong with them."""

    instance: Instance
    origins: dict[str, str]
    """For each setting: CONFIGURED, ASSUMED or the engine's route that told it."""
    warnings: tuple[str, ...]

    @property
    def guessed_events(self) -> bool:
        return self.origins["kv_events"] == ASSUMED


def resolve(config: InstanceConfig, facts: EngineFacts, model: str) -> Resolution:
    origins: dict[str, str] = {}
    warnings = list(facts.warnings)

    def choose(key: str, configured: T | None, told: T | None, default: T) -> T:
        origins[key] = CONFIGURED if configured is not None else facts.origins.get(key, ASSUMED)
        if configured is not None and told is not None and configured != told and key not in _QUIET_OVERRIDES:
            warnings.append(f"{key} is set to {configured}, but the engine says {told}")
        return configured if configured is not None else told if told is not None else default

    engine: Engine = choose("engine", config.engine, facts.engine, DEFAULT_ENGINE)
    version = choose("version", config.version, facts.version, None)
    profile = profile_of(engine, version)
    host = url_host(config.url)
    numbers = _rank_numbers(config, facts, origins, warnings)
    first_pinned = facts.ranks[0] if facts.ranks else 0
    origins["kv_events"] = _events_origin(config.kv_events, facts)
    spans = config.kv_events.spans_by_rank()
    ranks = tuple(
        Rank(
            rank,
            _pin(rank, spans.get(rank), first_pinned),
            _event_source(rank, config.kv_events, spans.get(rank), facts, host, warnings),
        )
        for rank in numbers
    )
    output_parsers = choose("output_parsers", config.output_parsers, facts.output_parsers, False)
    instance = Instance(
        id=instance_id(config),
        url=base_url(config.url),
        model=model,
        ranks=ranks,
        block_size=choose("block_size", config.block_size, facts.block_size, profile.default_block_size),
        engine=engine,
        version=version,
        role=choose("role", config.role, facts.role, "mixed"),
        served_names=facts.served_names or (),
        adapters=facts.adapters or (),
        dialect=dialect_name(engine, version, reasoning_parser=output_parsers),
        max_model_len=facts.max_model_len,
        capacity_tokens=facts.capacity_tokens,
        max_running=config.max_running or facts.max_running,
        step_tokens=facts.step_tokens,
        hybrid=bool(facts.hybrid),
        output_parsers=output_parsers,
        priority_order=choose("priority_order", config.priority_order, facts.priority_order, "none"),
        handoff=choose("handoff", config.handoff, facts.handoff, profile.default_handoff),
        group=choose("group", config.group or None, facts.group, ""),
        bootstrap_host=config.bootstrap_host or host,
        bootstrap_port=choose("bootstrap_port", config.bootstrap_port, facts.bootstrap_port, BOOTSTRAP_PORT),
        started=facts.started,
        parses_tools=facts.parses_tools is not False,
        prefix_caching=facts.prefix_caching is not False,
        reports_cached_tokens=bool(facts.reports_cached_tokens),
        uses_model_sampling=facts.uses_model_sampling is not False,
    )
    if instance.role != "decode":
        if facts.block_size not in (None, instance.block_size) and not any(rank.events for rank in ranks):
            warnings.append(f"block_size is set to {instance.block_size}, but the engine says {facts.block_size}")
        warnings += _cache_warnings(config.kv_events, facts, origins["kv_events"], engine)
    return Resolution(instance, origins, tuple(dict.fromkeys(warnings)))


def _rank_numbers(
    config: InstanceConfig, facts: EngineFacts, origins: dict[str, str], warnings: list[str]
) -> list[int]:
    named = set(config.kv_events.spans_by_rank())
    told = facts.ranks or ()
    origins["dp_size"] = CONFIGURED if config.dp_size or (named and not told) else facts.origins.get("ranks", ASSUMED)
    if config.dp_size is None:
        return sorted(named.union(told)) or [0]
    if told and len(told) != config.dp_size:
        warnings.append(f"dp_size is set to {config.dp_size}, but the engine says {len(told)}")
    first = told[0] if told else 0
    return sorted(named) if len(named) == config.dp_size else list(range(first, first + config.dp_size))


def _pin(rank: int, span: RankRange | None, first_pinned: int) -> int:
    if span is not None and span.first_pin is not None:
        return span.first_pin + rank - span.first
    return rank - first_pinned if rank >= first_pinned else rank


def _events_origin(settings: KvEvents, facts: EngineFacts) -> str:
    if not settings.enabled or settings.endpoint or any(span.port for span in settings.ranks):
        return CONFIGURED
    return facts.origins.get("publishers", ASSUMED)


def _told_publisher(rank: int, facts: EngineFacts) -> Publisher | None:
    """A rank that the engine left out is assumed to follow the pattern of its first."""
    if not facts.publishers:
        return None
    known = rank if rank in facts.publishers else min(facts.publishers)
    events, replay = facts.publishers[known]
    return Publisher(events.plus(rank - known), replay and replay.plus(rank - known))


def _event_source(
    rank: int, settings: KvEvents, span: RankRange | None, facts: EngineFacts, host: str, warnings: list[str]
) -> EventSource | None:
    def address(text: str | None, port: int | None, told: Endpoint | None, binds: bool) -> Endpoint | None:
        if base := Endpoint.parse(text or ""):
            found = base.plus(rank)
        elif told and is_loopback(told.host) and not is_loopback(host):
            found = Endpoint(host, told.port)
            warnings.append(f"it names a loopback address for its events, so {host} is tried; start it with tcp://*")
        else:
            found = told or Endpoint("*", 0)
        if span and span.host and not binds:
            found = found._replace(host=span.host)
        elif is_wildcard(found.host) and not binds:
            found = found._replace(host=host)
        found = found._replace(port=port + rank) if port else found
        return found if 0 < found.port <= 65535 else None

    if not settings.enabled:
        return None
    told = _told_publisher(rank, facts)
    if facts.publishers is None and not settings.endpoint and not (span and span.port):
        # Only when nothing at all is known: on its own, the conventional replay port could be another engine's.
        told = Publisher(Endpoint("*", EVENTS_PORT + rank), Endpoint("*", REPLAY_PORT + rank))
    events = address(settings.endpoint, span.port if span else None, told.events if told else None, settings.bind)
    replay = address(settings.replay_endpoint, span.replay_port if span else None, told.replay if told else None, False)
    return EventSource(str(events), str(replay) if replay else None, settings.bind) if events else None


def _cache_warnings(settings: KvEvents, facts: EngineFacts, origin: str, engine: Engine) -> list[str]:
    warnings = []
    if facts.prefix_caching is False:
        warnings.append("prefix caching is off in the engine, so no prompt can hit")
    if origin == ASSUMED:
        warnings.append(
            f"it does not tell where it publishes KV events; trying the conventional ports {EVENTS_PORT}+rank and "
            f"{REPLAY_PORT}+rank (set kv_events.endpoint if they differ)"
        )
    elif settings.enabled and facts.publishers == {}:
        warnings.append(f"it publishes no KV events, so its index is approximate; {REMEDIES[engine].events}")
    return warnings
