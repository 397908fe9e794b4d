"""The union of the fleets that several supervisors describe."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from coordinator.core.fleet import Instance

GRACE_SECONDS = 120.0
"""How long a departed supervisor's instances are kept, so that restarting it does not cost the index."""


class FleetUnion:
    """Merges the fleets of all supervisors, and keeps a departed one's instances for a while."""

    def __init__(self) -> None:
        self._live: dict[Hashable, Sequence[Instance]] = {}
        self._left_behind: dict[str, tuple[Instance, float]] = {}

    def set(self, supervisor: Hashable, instances: Sequence[Instance]) -> None:
        self._live[supervisor] = instances
        for instance in instances:
            if instance.state != "down":
                self._left_behind.pop(instance.id, None)

    def depart(self, supervisor: Hashable, now: float) -> bool:
        """Returns whether it had described a fleet."""
        instances = self._live.pop(supervisor, None)
        known = {instance.id for fleet in self._live.values() for instance in fleet if instance.state != "down"}
        for instance in instances or ():
            if instance.id not in known:
                self._left_behind[instance.id] = (instance, now + GRACE_SECONDS)
        return instances is not None

    def expire(self, now: float) -> bool:
        """Returns whether anything went."""
        before = len(self._left_behind)
        self._left_behind = {name: kept for name, kept in self._left_behind.items() if kept[1] > now}
        return len(self._left_behind) < before

    def union(self) -> list[Instance]:
        merged: dict[str, Instance] = {}
        for fleet in self._live.values():
            for instance in fleet:
                other = merged.get(instance.id)
                merged[instance.id] = instance if other is None else _more_available(other, instance)
        supervised = {instance.model for instance in merged.values()}
        for name, (instance, _) in self._left_behind.items():
            # A new supervisor that has yet to reach an instance knows less about its ranks than the old one did.
            if name not in merged or merged[name].state == "down":
                unreachable = name in merged or instance.model in supervised
                merged[name] = replace(instance, state="down") if unreachable else instance
        return list(merged.values())


def _more_available(first: Instance, second: Instance) -> Instance:
    if first.state == second.state == "serving":
        available = {rank.dp_rank for rank in second.ranks if rank.available}
        ranks = tuple(replace(rank, available=True) if rank.dp_rank in available else rank for rank in first.ranks)
        # A replica that knows of no canary or drain is behind the one that does, or is of the first release.
        share = second.traffic_share if first.traffic_share is None else first.traffic_share
        return replace(first, ranks=ranks, traffic_share=share, drain_ends=first.drain_ends or second.drain_ends)
    return second if second.state == "serving" or (first.state == "down" and second.state != "down") else first
