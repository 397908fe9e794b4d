"""What the supervisors that share a conductor agree on, and where they differ. It has no sockets and no clock."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import Instance
from coordinator.core.overrides import CORDON, INSTANCE_KINDS, Overrides
from coordinator.ipc.conductor import Agreement, SetFleet, SettingConflict

SETTLE_SECONDS = 5.0
"""Replicas hear of a new pod a moment apart, so a difference between their instances counts only after this long."""
MAX_CONFLICTS = 100
OLD_REPLICA = "a replica of the first release"
_COMPARED = ("model", "role", "traffic_share")


class Replicas:
    """The latest word of each supervisor, the overrides of them all, and the scheduler's settings in force."""

    def __init__(self) -> None:
        self.overrides = Overrides()
        self.scheduling = Scheduling()
        self._fleets: dict[Hashable, SetFleet] = {}
        self._instance_conflicts: dict[str, tuple[SettingConflict, float]] = {}
        """By setting, with the time since which it has differed."""

    def hear(self, supervisor: Hashable, fleet: SetFleet, now: float) -> None:
        before = self._fleets.get(supervisor)
        self._fleets[supervisor] = fleet
        self.overrides.merge(fleet.overrides)
        if before is not None:
            listed = {instance.id for each in self._fleets.values() for instance in each.instances}
            for name in {instance.id for instance in before.instances} - listed:
                for kind in INSTANCE_KINDS:
                    self.overrides.withdraw(kind, name)
        self._compare(now)

    def depart(self, supervisor: Hashable, now: float) -> None:
        if self._fleets.pop(supervisor, None) is not None:
            self._compare(now)

    def with_cordons(self, instances: Sequence[Instance]) -> list[Instance]:
        """A cordon holds at once, and also for a replica that cannot hear of it."""
        return [
            replace(each, state="cordoned")
            if each.state == "serving" and self.overrides.get(CORDON, each.id, bool)
            else each
            for each in instances
        ]

    def listeners(self) -> list[Hashable]:
        """The supervisors that can be sent an Agreement. Those of the first release would close the link."""
        return [supervisor for supervisor, fleet in self._fleets.items() if fleet.replica is not None]

    def agreement(self, now: float) -> Agreement:
        settled = [conflict for conflict, since in self._instance_conflicts.values() if now - since >= SETTLE_SECONDS]
        conflicts = [*self._scheduling_conflicts(), *settled][:MAX_CONFLICTS]
        return Agreement(sorted(self._named()), self.overrides.entries(), conflicts)

    def _named(self) -> dict[str, SetFleet]:
        named: dict[str, SetFleet] = {}
        for number, fleet in enumerate(self._fleets.values(), 1):
            name = fleet.replica or OLD_REPLICA
            named[f"{name} ({number})" if name in named else name] = fleet
        return named

    def _compare(self, now: float) -> None:
        wanted = [fleet.scheduling for fleet in self._fleets.values()]
        # While any replica still asks for the settings in force, a reload of another must not change them.
        if wanted and self.scheduling not in wanted:
            self.scheduling = wanted[0]
        before = self._instance_conflicts
        self._instance_conflicts = {
            conflict.setting: (conflict, before[conflict.setting][1] if conflict.setting in before else now)
            for conflict in (_instance_conflicts(self._named()) if len(self._fleets) > 1 else ())
        }

    def _scheduling_conflicts(self) -> Iterator[SettingConflict]:
        if all(fleet.scheduling == self.scheduling for fleet in self._fleets.values()):
            return
        settings = {name: dict(_flat("scheduler", fleet.scheduling)) for name, fleet in self._named().items()}
        for key, in_force in _flat("scheduler", self.scheduling):
            values = {name: each[key] for name, each in settings.items()}
            if len(set(values.values())) > 1:
                yield SettingConflict(key, values, in_force)


def _instance_conflicts(fleets: Mapping[str, SetFleet]) -> Iterator[SettingConflict]:
    """Replicas may serve different models. Health is left out, since each rightly has its own view of that."""
    listed = {
        name: {each.id: each for each in fleet.instances if each.state != "draining"} for name, fleet in fleets.items()
    }
    models = {name: {each.model for each in fleet.instances} for name, fleet in fleets.items()}
    serving = {each.id: each for fleet in fleets.values() for each in fleet.instances if each.state == "serving"}
    for instance in serving.values():
        copies = {name: each[instance.id] for name, each in listed.items() if instance.id in each}
        lacking = [name for name in fleets if name not in copies and instance.model in models[name]]
        if lacking:
            values = dict.fromkeys(copies, "listed") | dict.fromkeys(lacking, "not listed")
            yield SettingConflict(f"instances[{instance.id}]", values)
        for key in _COMPARED:
            if any(getattr(each, key) != getattr(instance, key) for each in copies.values()):
                values = {name: _text(getattr(each, key)) for name, each in copies.items()}
                yield SettingConflict(f"instances[{instance.id}].{key}", values)


def _flat(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Struct):
        for key, inner in asdict(value).items():
            yield from _flat(f"{path}.{key}", inner)
    else:
        yield path, _text(value)


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
