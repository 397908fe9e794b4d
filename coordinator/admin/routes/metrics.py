"""/metrics. Series are built anew for each scrape, so those of an instance vanish with it."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.core.placement import SliceStatus, WorkingSet
from coordinator.core.records import MetricFamily
from coordinator.fleet.member import MemberState
from coordinator.fleet.sources.kubernetes.plan import PodState
from coordinator.ipc.conductor import RankStatus, Status, StreamState
from coordinator.supervisor.runtime import Runtime

PREFIX = "kv_coordinator_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Rows = Iterable[tuple[tuple[object, ...], float | None]]

_BY_RANK: dict[str, tuple[str, Callable[[RankStatus], float | None]]] = {
    "rank_in_flight": ("Requests placed on the rank and not finished.", lambda r: r.load.in_flight),
    "rank_queued": ("Queued requests that are waiting for this rank.", lambda r: r.load.queued),
    "rank_prefill_tokens": ("Prompt tokens that the rank has yet to compute.", lambda r: r.load.prefill_tokens),
    "backlog_seconds": ("Predicted time to start all that waits for the rank.", lambda r: r.load.backlog_seconds),
    "rank_kv_usage_ratio": ("Share of the rank's KV cache that running requests use.", lambda r: r.load.kv_usage),
    "rank_silent": ("1 if the rank serves prompts but sends no events.", lambda r: r.stream.state == "silent"),
    "last_event_age_seconds": ("Time since the rank's last event.", lambda r: r.stream.last_event_age_seconds),
    "event_gaps_total": ("Gaps in the rank's event stream.", lambda r: r.stream.gaps),
    "rank_restarts_total": ("Restarts seen in the rank's event stream.", lambda r: r.stream.restarts),
    "drift_blocks_total": ("Blocks dropped because the engine did not have them.", lambda r: r.stream.drift_blocks),
}


class _Scrape(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> list[Metric]:
        return self._families


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Prometheus text."""
        totals, status = await asyncio.gather(runtime.front_ends.metrics(), runtime.conductors.status())
        families = [*map(_from_front_ends, totals), *process_families(runtime), *fleet_families(runtime)]
        families += model_families(runtime)
        families += pod_families(runtime) if runtime.pods.sources else []
        families += conductor_families(runtime, status) if status else []
        # With a thousand ranks this is long enough to delay the linked workers' tokens, which share the loop.
        return Response(await asyncio.to_thread(generate_latest, _Scrape(families)), media_type=CONTENT_TYPE)

    return routes


def _from_front_ends(family: MetricFamily) -> Metric:
    metric = Metric(family.name, family.documentation, family.kind)
    for sample in family.samples:
        metric.add_sample(*sample)
    return metric


def _family(name: str, documentation: str, labels: tuple[str, ...], rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(PREFIX + name, documentation, labels=labels)
    for values, number in rows:
        if number is not None:
            family.add_metric([str(value) for value in values], float(number))
    return family


def process_families(runtime: Runtime) -> Iterator[Metric]:
    restarts = [(("front_end",), sum(one.restarts for one in runtime.front_ends.all))]
    restarts += [(("conductor",), runtime.conductor_process.restarts)] if runtime.conductor_process else []
    links = [((link.url,), link.is_up) for link in runtime.conductors.links]
    yield _family("ready", "1 while /readyz answers 200.", (), [((), runtime.unready_reason() is None)])
    yield _family("front_ends", "Front ends that are listening.", (), [((), runtime.front_ends.listening)])
    yield _family("conductor_up", "1 while the conductor answers.", ("conductor",), links)
    yield _family("process_restarts_total", "Children that were restarted.", ("process",), restarts)
    yield _family("config_reload_failed", "1 if the last reload was refused.", (), [((), runtime.reload_failed)])


def fleet_families(runtime: Runtime) -> Iterator[Metric]:
    members, instances = runtime.membership.members.values(), runtime.membership.view().instances.values()
    yield _family(
        "instance_state",
        "1 for the state that the instance is in.",
        ("model", "engine_instance", "state"),
        (((m.model or "", m.id, state), m.shown_state == state) for m in members for state in get_args(MemberState)),
    )
    yield _family(
        "instance_info",
        "What the instance is, and whose token ids are used for it.",
        ("model", "engine_instance", "engine", "version", "role", "token_source"),
        (((i.model, i.id, i.engine, i.version or "", i.role, i.token_source), 1) for i in instances),
    )
    yield from rollout_families(runtime)
    labels = ("model", "engine_instance", "dp_rank")
    ranks = [((one.model, one.id, rank.dp_rank), one, rank) for one in instances for rank in one.ranks]
    available = ((key, one.state == "serving" and rank.available) for key, one, rank in ranks)
    yield _family("rank_available", "1 while the rank takes new requests.", labels, available)
    capacities = ((key, one.capacity_tokens) for key, one, _ in ranks)
    yield _family("rank_capacity_tokens", "Size of the rank's device cache.", labels, capacities)


def rollout_families(runtime: Runtime) -> Iterator[Metric]:
    labels = ("model", "engine_instance")
    members = [((each.model or "", each.id), each) for each in runtime.membership.members.values()]
    shares = ((key, each.traffic_share) for key, each in members)
    yield _family("instance_traffic_share", "A canary's share of the model's new conversations.", labels, shares)
    named = (((*key, *label), 1) for key, each in members for label in each.labels.items())
    yield _family("instance_label", "1 for each of the instance's labels.", (*labels, "name", "value"), named)
    conflicts = [((), len(runtime.replicas.conflicts))]
    yield _family("replica_conflicts", "Settings that differ between the conductor's replicas.", (), conflicts)


def model_families(runtime: Runtime) -> Iterator[Metric]:
    models, holds, front_ends = runtime.membership.view().models, runtime.holds, runtime.front_ends.all
    desired = runtime.desired_instances.current().items()
    yield _family("desired_instances", "Instances that the model's demand needs.", ("model", "role"), desired)
    held = (((model,), model in holds) for model in models)
    yield _family("model_held", "1 while the model's requests are held.", ("model",), held)
    waiting = (((model,), sum(one.waiting.get(model, 0) for one in front_ends)) for model in models)
    yield _family("waiting_requests", "Requests that wait for a hold to end, or for an instance.", ("model",), waiting)


def pod_families(runtime: Runtime) -> Iterator[Metric]:
    sources = runtime.pods.sources.items()
    watches = (((model,), source.follower.is_current) for model, source in sources)
    yield _family("kubernetes_watch_up", "1 while pods are followed.", ("model",), watches)
    pods = (((model, state), source.plan.pods[state]) for model, source in sources for state in get_args(PodState))
    yield _family("kubernetes_pods", "Pods that match.", ("model", "state"), pods)


def overload_families(sets: list[WorkingSet]) -> Iterator[Metric]:
    deferred = (((each.model,), each.deferred) for each in sets)
    yield _family("deferred_requests", "Cold requests that wait behind all warm ones.", ("model",), deferred)
    ratios = (
        ((each.model,), (each.held_tokens + each.waiting_tokens) / each.capacity_tokens)
        for each in sets
        if each.capacity_tokens
    )
    yield _family("working_set_ratio", "Tokens cached or waiting for room, over the capacity.", ("model",), ratios)


def slice_families(statuses: list[SliceStatus]) -> Iterator[Metric]:
    sent = (((each.instance,), each.sent) for each in statuses)
    yield _family("slices_total", "Slices of long prompts that were sent.", ("engine_instance",), sent)
    labels = ("engine_instance", "cause")
    counts = [(each, {"failed": each.failed, "not_reused": each.not_reused}) for each in statuses]
    faults = (((each.instance, cause), count) for each, by_cause in counts for cause, count in by_cause.items())
    yield _family("slice_faults_total", "Requests whose slices were stopped.", labels, faults)
    paused = (((each.instance, cause), each.paused == cause) for each, by_cause in counts for cause in by_cause)
    yield _family("slices_paused", "1 while the instance is sent no slices, for this cause.", labels, paused)


def conductor_families(runtime: Runtime, status: Status) -> Iterator[Metric]:
    labels = ("model", "engine_instance", "dp_rank")
    # A shared conductor also knows other coordinators' instances, and may not have heard of a removal yet.
    ours = runtime.membership.members
    ranks = [((rank.model, rank.instance, rank.dp_rank), rank) for rank in status.ranks if rank.instance in ours]
    for name, (documentation, read) in _BY_RANK.items():
        yield _family(name, documentation, labels, ((key, read(rank)) for key, rank in ranks))
    events = (((*key, kind), count) for key, rank in ranks for kind, count in rank.stream.events.items())
    yield _family("events_total", "KV events from the rank.", (*labels, "kind"), events)
    blocks = (((*key, tier), count) for key, rank in ranks for tier, count in rank.stream.blocks.items())
    yield _family("blocks", "Blocks that the index holds for the rank.", (*labels, "tier"), blocks)
    states = (((*key, state), rank.stream.state == state) for key, rank in ranks for state in get_args(StreamState))
    yield _family(
        "rank_stream_state", "1 for the state that the rank's event stream is in.", (*labels, "state"), states
    )
    yield _family("queue_length", "Requests waiting for a placement.", (), [((), status.queue_length)])
    models = {rank.model for _, rank in ranks}
    yield from overload_families([each for each in status.working_sets if each.model in models])
    yield from slice_families([each for each in status.slices if each.instance in ours])
    yield _family(
        "wrong_renderings_total",
        "Requests whose token ids were not the engine's, by the feature that is blamed.",
        ("engine_instance", "feature"),
        (((each.instance, each.feature), each.requests) for each in status.wrong_renderings if each.instance in ours),
    )
    shadow = (((name,), value) for name, value in status.shadow.items())
    yield _family("shadow_total", "Running totals of the shadow policy beside the live one.", ("quantity",), shadow)
