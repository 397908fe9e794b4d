"""From the pods that match a selector to the instances that should be in the fleet. No sockets and no clock."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from coordinator.config.checks import instance_problems
from coordinator.config.schema import InstanceConfig, Kubernetes, RankRange
from coordinator.fleet.sources.kubernetes.marks import BadMark, PodPosition, instances_of, place_of
from coordinator.fleet.sources.kubernetes.pod import Pod
from coordinator.fleet.sources.kubernetes.rollout_marks import drain_ends, with_rollout_marks

PodState = Literal["joined", "not_ready", "terminating", "incomplete", "invalid"]
"""The pods of a multi-node instance share one state."""

ToldRanks = Mapping[str, Sequence[int]]
"""By instance id, the ranks that the engine says it serves."""


@dataclass
class PodPlan:
    """The instances that a set of pods makes up, and why any pods were left out."""

    instances: list[InstanceConfig] = field(default_factory=list)
    pods: Counter[PodState] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    drain_ends: dict[str, float] = field(default_factory=dict)
    """By id, for the instances whose pods are terminating: the Unix time until which they may keep conversations."""
    earlier: Mapping[str | None, InstanceConfig] = field(default_factory=dict)
    """By id, the instances of the plan before."""

    def leave_out(self, pods: Sequence[Pod], state: PodState, reason: str | None = None) -> None:
        self.pods[state] += len(pods)
        if reason is not None:
            self.problems.append(f"pod {pods[0].name} is left out: {reason}")


def plan_fleet(
    pods: Iterable[Pod], settings: Kubernetes, told: ToldRanks, earlier: Iterable[InstanceConfig] = ()
) -> PodPlan:
    plan = PodPlan(earlier={each.id: each for each in earlier})
    groups: defaultdict[PodPosition, list[tuple[int, Pod]]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod.name):
        try:
            place = None if settings.every_pod_serves else place_of(pod)
        except BadMark as fault:
            plan.leave_out([pod], "invalid", str(fault))
            continue
        if place is None:
            _admit(plan, [pod], settings, told)
        else:
            groups[place].append((place.index, pod))
    for place, entries in groups.items():
        _admit_group(plan, place, entries, settings, told)
    return plan


def _admit_group(
    plan: PodPlan, place: PodPosition, entries: list[tuple[int, Pod]], settings: Kubernetes, told: ToldRanks
) -> None:
    entries = sorted(entries, key=lambda entry: entry[0])
    if [index for index, _ in entries] == list(range(place.nodes)):
        _admit(plan, [pod for _, pod in entries], settings, told)
        return
    staying = [entry for entry in entries if not entry[1].is_leaving]
    indexes, pods = [index for index, _ in staying], [pod for _, pod in staying]
    plan.pods["terminating"] += len(entries) - len(staying)
    if indexes == list(range(place.nodes)):
        _admit(plan, pods, settings, told)
    elif len(set(indexes)) < len(indexes):
        plan.leave_out(pods, "invalid", f"two pods of its multi-node instance have the same node index: {indexes}")
    elif len(staying) < len(entries):
        plan.leave_out(pods, "terminating")
    elif not all(pod.is_ready for pod in pods):
        plan.leave_out(pods, "not_ready")
    else:
        reason = f"its multi-node instance has {len(pods)} of {place.nodes} pods; the selector must match them all"
        plan.leave_out(pods, "incomplete", reason)


def _admit(plan: PodPlan, pods: list[Pod], settings: Kubernetes, told: ToldRanks) -> None:
    """The first pod serves HTTP for them all."""
    ends = [drain_ends(pod) for pod in pods if pod.is_leaving]
    if ends and not (all(ends) and all(pod.is_ready for pod in pods)):
        return plan.leave_out(pods, "terminating")
    try:
        # Read before readiness, so that a misspelling shows while the engine is still loading its weights.
        instances = _in_rollout(plan, pods[0], instances_of(pods[0], settings))
    except BadMark as fault:
        return plan.leave_out(pods, "invalid", str(fault))
    if not all(pod.is_ready for pod in pods):
        return plan.leave_out(pods, "not_ready")
    if len(pods) > 1:
        hosts = [pod.status.ip for pod in pods]
        instances = [_spread(one, hosts, told.get(one.id or "", ())) for one in instances]
    for problem in (problem for one in instances for problem in instance_problems(one) if problem.fatal):
        return plan.leave_out(pods, "invalid", problem.describe())
    plan.pods["terminating" if ends else "joined"] += len(pods)
    plan.instances += instances
    if ends:
        plan.drain_ends |= {one.id or "": min(filter(None, ends)) for one in instances}
    return None


def _in_rollout(plan: PodPlan, pod: Pod, instances: list[InstanceConfig]) -> list[InstanceConfig]:
    """These marks are edited on pods that are serving, so a slip leaves such a pod as it was."""
    try:
        return with_rollout_marks(pod, instances)
    except BadMark as fault:
        if not all(one.id in plan.earlier for one in instances):
            raise
        plan.problems.append(f"pod {pod.name} keeps its traffic share and labels: {fault}")
    return [
        replace(one, traffic_share=plan.earlier[one.id].traffic_share, labels=plan.earlier[one.id].labels)
        for one in instances
    ]


def _spread(instance: InstanceConfig, hosts: Sequence[str], told: Sequence[int]) -> InstanceConfig:
    """Ranks fill the pods evenly and in order. A rank that spans several pods publishes on the first of them."""
    ranks = range(instance.dp_size) if instance.dp_size else told
    spans = []
    for node, entries in groupby(enumerate(ranks), key=lambda entry: entry[0] * len(hosts) // len(ranks)):
        own = [rank for _, rank in entries]
        spans.append(RankRange(first=own[0], last=own[-1], host=hosts[node]))
    return replace(instance, kv_events=replace(instance.kv_events, ranks=tuple(spans)))
