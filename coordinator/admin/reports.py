"""An instance as the admin API shows it: membership, discovery and the conductor's account together, with no secret."""

import time
from collections.abc import Iterable

from msgspec import Struct

from coordinator.config.urls import base_url
from coordinator.core.fleet import EventSource, RankId, TokenSource
from coordinator.core.placement import RankLoad
from coordinator.fleet.member import Member, MemberState
from coordinator.fleet.view import FleetView
from coordinator.ipc.conductor import RankStatus, Status, StreamStatus
from coordinator.supervisor.runtime import Runtime
from engine_adapters.engines import Engine
from engine_adapters.profile import HandoffKind, PriorityOrder, Role


class RankReport(Struct):
    """One rank of an instance, with its event stream and its load if a conductor answers."""

    dp_rank: int
    pin: int
    available: bool
    events: EventSource | None
    stream: StreamStatus | None = None
    load: RankLoad | None = None


class InstanceReport(Struct, kw_only=True):
    """An instance's state, and its settings as configured or discovered."""

    id: str
    url: str
    source: str
    state: MemberState
    cordoned: bool
    error: str | None
    warnings: tuple[str, ...]
    open_requests: int
    model: str | None
    traffic_share: float | None = None
    labels: dict[str, str] = {}
    drain_seconds_left: float | None = None
    role: Role | None = None
    engine: Engine | None = None
    version: str | None = None
    dp_size: int | None = None
    block_size: int | None = None
    engine_block_size: int | None = None
    capacity_tokens: int | None = None
    max_model_len: int | None = None
    served_names: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    dialect: str | None = None
    token_source: TokenSource | None = None
    hybrid: bool | None = None
    output_parsers: bool | None = None
    priority_order: PriorityOrder | None = None
    handoff: HandoffKind | None = None
    group: str | None = None
    started: float | None = None
    tokenizer: str | None = None
    prompts_compared: int = 0
    prefix_caching: bool | None = None
    reports_cached_tokens: bool | None = None
    origins: dict[str, str] = {}
    ranks: list[RankReport] = []


_FROM_INSTANCE = (
    *("role", "engine", "version", "block_size", "capacity_tokens", "max_model_len", "served_names", "adapters"),
    *("dialect", "token_source", "hybrid", "output_parsers", "priority_order", "handoff", "group", "started"),
)


async def report_instances(runtime: Runtime, members: Iterable[Member]) -> list[InstanceReport]:
    members = list(members)
    return reports_from(runtime, members, await runtime.conductors.status())


def reports_from(runtime: Runtime, members: Iterable[Member], status: Status | None) -> list[InstanceReport]:
    by_rank = {(rank.instance, rank.dp_rank): rank for rank in status.ranks} if status else {}
    view, open_requests = runtime.membership.view(), runtime.front_ends.open_requests()
    return [_report(member, view, open_requests[member.id], by_rank) for member in members]


def _report(member: Member, view: FleetView, open_requests: int, ranks: dict[RankId, RankStatus]) -> InstanceReport:
    report = InstanceReport(
        id=member.id,
        url=base_url(member.wanted.instance.url),
        source=member.source,
        state="draining" if member.draining else member.shown_state,
        cordoned=member.cordoned,
        error=member.error,
        warnings=view.warnings.get(member.id, ()),
        open_requests=open_requests,
        model=member.model,
        traffic_share=member.traffic_share,
        labels=member.labels,
        drain_seconds_left=member.drain_ends and round(max(member.drain_ends - time.time(), 0.0), 1),
        role=member.wanted.instance.role,
    )
    instance = view.instances.get(member.id)
    if instance is None or member.resolution is None or member.facts is None:
        return report
    for name in _FROM_INSTANCE:
        setattr(report, name, getattr(instance, name))
    report.dp_size = len(instance.ranks)
    report.tokenizer = view.models[instance.model].tokenizer
    report.prompts_compared = member.tokens.compared
    report.engine_block_size = member.facts.block_size
    report.prefix_caching = member.facts.prefix_caching
    report.reports_cached_tokens = member.facts.reports_cached_tokens
    report.origins = member.resolution.origins
    for rank in instance.ranks:
        row = RankReport(rank.dp_rank, rank.pin, rank.available, rank.events)
        if status := ranks.get((member.id, rank.dp_rank)):
            row.stream, row.load = status.stream, status.load
        report.ranks.append(row)
    return report
