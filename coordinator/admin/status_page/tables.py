"""The rows of the page's tables of queues, teams, canaries and diverging prompts.

Counts and rates are this coordinator's, over the last few minutes. What is queued and running is the conductor's, now.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from coordinator.admin.reports import InstanceReport
from coordinator.admin.status_page.recent_counts import Increases
from coordinator.core.placement import TeamQueue, WorkingSet

MOST_TEAMS = 100
MOST_DIVERGENCES = 10


class QueueRow(Struct):
    """One model's queue."""

    model: str
    queued: int
    deferred: int
    running: int
    slots: int | None
    """How many requests its serving ranks generate for at once, if all have a known limit."""
    longest_wait_seconds: float | None
    mean_wait_seconds: float | None


class TeamRow(Struct):
    """One team, over all models."""

    team: str
    priorities: list[int]
    shares: list[float]
    """Of its open requests; likewise `priorities`."""
    queued: int
    running: int
    longest_wait_seconds: float | None
    prompt_tokens: float
    cached_share: float | None
    output_tokens: float
    mean_first_token_seconds: float | None
    refusals: dict[str, float]


class CanaryRow(Struct):
    """An instance with a traffic share or, where `instance` is None, its model's other instances together."""

    model: str
    instance: str | None
    labels: dict[str, str]
    traffic_share: float
    request_share: float | None
    failed_share: float | None
    mean_first_token_seconds: float | None
    cached_share: float | None


class DivergenceRow(Struct):
    """One team's prompts that depart from earlier ones in one part."""

    team: str
    model: str
    part: str
    requests: float
    lost_tokens: float


def queue_rows(
    instances: Collection[InstanceReport], teams: Sequence[TeamQueue], sets: Sequence[WorkingSet], recent: Increases
) -> Iterator[QueueRow]:
    waited, placed = recent.by("queue_seconds_sum", "model"), recent.by("queue_seconds_count", "model")
    for model in sorted({each.model for each in instances if each.model}):
        own = [each for each in instances if each.model == model]
        loads = [rank.load for each in own for rank in each.ranks if rank.load]
        generating = [each for each in own if each.role != "prefill"]
        serving = [rank.load for each in generating if each.state == "serving" for rank in each.ranks]
        limits = [(load.max_running or 0) if load else 0 for load in serving]
        deferred = sum(each.deferred for each in sets if each.model == model)
        waiting = [each for each in teams if each.model == model and each.queued]
        yield QueueRow(
            model,
            # A conductor of the first release tells of no teams.
            sum(each.queued for each in waiting) or sum(load.queued for load in loads) + deferred,
            deferred,
            sum(rank.load.in_flight for each in generating for rank in each.ranks if rank.load),
            sum(limits) if limits and all(limits) else None,
            max((each.longest_wait_seconds for each in waiting), default=None),
            _ratio(waited[model,], placed[model,]),
        )


def team_rows(teams: Sequence[TeamQueue], recent: Increases) -> list[TeamRow]:
    """Those that wait or are refused come first, and then those that cause the most work."""
    usage = recent.by("usage_tokens_total", "key", "kind")
    seconds, timed = (recent.by(f"key_time_to_first_token_seconds_{part}", "key") for part in ("sum", "count"))
    refusals: dict[str, dict[str, float]] = {}
    for (name, cause), times in recent.by("key_refusals_total", "key", "cause").items():
        refusals.setdefault(name, {})[cause] = times
    queues: dict[str, list[TeamQueue]] = {name: [] for name in {*refusals, *(name for name, _ in usage)}}
    for each in teams:
        queues.setdefault(each.team, []).append(each)
    rows = [
        TeamRow(
            name,
            sorted({each.priority for each in own}),
            sorted({each.share for each in own}),
            sum(each.queued for each in own),
            sum(each.running for each in own),
            max((each.longest_wait_seconds for each in own if each.queued), default=None),
            usage[name, "prompt"],
            _ratio(usage[name, "cached"], usage[name, "prompt"]),
            usage[name, "output"],
            _ratio(seconds[name,], timed[name,]),
            refusals.get(name, {}),
        )
        for name, own in queues.items()
    ]

    def order(row: TeamRow) -> tuple[bool, float, str]:
        work = row.prompt_tokens - usage[row.team, "cached"] + row.output_tokens
        return not (row.queued or row.refusals), -work, row.team

    return sorted(rows, key=order)[:MOST_TEAMS]


def canary_rows(instances: Collection[InstanceReport], recent: Increases) -> Iterator[CanaryRow]:
    results = recent.by("instance_requests_total", "engine_instance", "result")
    names = ("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count")
    sums = [
        recent.by(f"instance_{name}", "engine_instance")
        for name in (*names, "cached_tokens_total", "prompt_tokens_total")
    ]

    def requests(group: list[InstanceReport], kinds: tuple[str, ...] = ("ok", "rejected", "failed")) -> float:
        return sum(results[each.id, kind] for each in group for kind in kinds)

    canaries = [each for each in instances if each.traffic_share is not None]
    for model, role in dict.fromkeys((each.model, each.role) for each in canaries):
        peers = [each for each in instances if (each.model, each.role) == (model, role)]
        groups = [
            (each.id, each.labels, each.traffic_share, [each]) for each in peers if each.traffic_share is not None
        ]
        rest = max(1 - sum(share for _, _, share, _ in groups), 0)
        others = [each for each in peers if each.traffic_share is None]
        for name, labels, share, group in [*groups, *([(None, {}, rest, others)] if others else [])]:
            seconds, timed, cached, prompt = (sum(by_id[each.id,] for each in group) for by_id in sums)
            yield CanaryRow(
                model or "",
                name,
                labels,
                share,
                _ratio(requests(group), requests(peers)),
                _ratio(requests(group, ("failed",)), requests(group)),
                _ratio(seconds, timed),
                _ratio(cached, prompt),
            )


def divergence_rows(recent: Increases) -> list[DivergenceRow]:
    """The costliest first."""
    requests, tokens = (recent.by(f"diverged_{name}_total", "key", "model", "part") for name in ("requests", "tokens"))
    rows = [
        DivergenceRow(team, model, part, times, tokens[team, model, part])
        for (team, model, part), times in requests.items()
    ]
    return sorted(rows, key=lambda row: -row.lost_tokens)[:MOST_DIVERGENCES]


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
