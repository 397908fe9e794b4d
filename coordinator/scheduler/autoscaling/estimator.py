"""`desired_instances` for each model and role. It rises at once and falls slowly, so that an autoscaler can obey it."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence

from coordinator.config.schema import Autoscaling
from coordinator.core.demand import PromptDemand
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import RankLoad
from coordinator.scheduler.autoscaling.sizing import InstanceGroup, instances_for_prompts, instances_for_sequences
from engine_adapters.profile import Role

PAIR: frozenset[Role] = frozenset({"prefill", "decode"})
UPDATE_SECONDS = 15.0
AVERAGED_UPDATES = 8
SPARE_GROWTH = 1.15
"""The number falls only to one that would carry this many times the demand."""
STEP_SHARE = 0.1
"""It falls by one instance at a time, or by this share of them if that is more."""
STEPS_IN_A_WINDOW = 4
"""The least time between two steps down is `scale_down_seconds` over this."""


class RoleEstimator:
    """The number for one role of one model."""

    def __init__(self, now: float) -> None:
        self.desired = 0
        self._created = now
        self._stepped = now
        self._groups: deque[InstanceGroup] = deque(maxlen=AVERAGED_UPDATES)
        self._peaks: deque[tuple[float, int]] = deque()
        """The recent needs that no later one has reached, with their times; so the first is the highest."""

    def update(
        self, settings: Autoscaling, group: InstanceGroup, prompts: PromptDemand | None, in_use: bool, now: float
    ) -> None:
        """`prompts` is given to the role that prefills them."""
        self._groups.append(group)
        mean = InstanceGroup.mean(self._groups)

        def needed(growth: float) -> int:
            for_prompts = instances_for_prompts(mean, prompts, settings.first_token_seconds, growth) if prompts else 0
            return max(for_prompts, instances_for_sequences(mean, growth), int(in_use))

        self.desired = max(self.desired, needed(1.0))
        self._remember(needed(SPARE_GROWTH), now)
        while self._peaks[0][0] < now - settings.scale_down_seconds:
            self._peaks.popleft()
        enough = self._peaks[0][1]
        if enough < self.desired and now - self._stepped >= settings.scale_down_seconds / STEPS_IN_A_WINDOW:
            self.desired = max(enough, self.desired - max(int(STEP_SHARE * self.desired), 1))
            self._stepped = now

    def keep_at_least(self, instances: int, now: float) -> None:
        """As if so many were needed now."""
        self.desired = max(self.desired, instances)
        self._remember(instances, now)

    def is_new(self, now: float) -> bool:
        """It has seen too little of the demand to know better than whoever sized the fleet."""
        return now - self._created < AVERAGED_UPDATES * UPDATE_SECONDS

    def _remember(self, instances: int, now: float) -> None:
        while self._peaks and self._peaks[-1][1] <= instances:
            self._peaks.pop()
        self._peaks.append((now, instances))


class Estimator:
    """The numbers of all models. Call `update` every UPDATE_SECONDS. It has no clock and no I/O."""

    def __init__(self) -> None:
        self._roles: dict[str, dict[Role, RoleEstimator]] = {}
        self._seen: dict[str, set[Role]] = {}
        """The roles that each model has had instances of."""

    def desired(self) -> dict[tuple[str, Role], int]:
        return {(model, role): one.desired for model, roles in self._roles.items() for role, one in roles.items()}

    def set_fleet(self, settings: Mapping[str, Autoscaling], instances: Sequence[Instance], now: float) -> None:
        """A new number starts at the count of instances. A model that has had none gets a number for every role."""
        self._seen = {model: self._seen.get(model, set()) for model in settings}
        counts: dict[tuple[str, Role], int] = {}
        for each in instances:
            if each.model in self._seen and _stays(each):
                self._seen[each.model].add(each.role)
                counts[each.model, each.role] = counts.get((each.model, each.role), 0) + 1
        before, self._roles = self._roles, {}
        for model, seen in self._seen.items():
            wanted: Collection[Role] = seen | PAIR if seen & PAIR else seen or ("mixed", *PAIR)
            roles = self._roles[model] = {}
            for role in sorted(wanted):
                roles[role] = before.get(model, {}).get(role) or RoleEstimator(now)
                if roles[role].is_new(now):
                    roles[role].keep_at_least(counts.get((model, role), 0), now)
                if not settings[model].wait_seconds:
                    # With no instance, its next request would be refused.
                    roles[role].keep_at_least(1, now)

    def asked_for(self, model: str, now: float) -> None:
        """Requests are held, or find no instance. They are missing from the demand, so no number may fall."""
        for role in self._roles.get(model, {}).values():
            role.keep_at_least(max(role.desired, 1), now)

    def update(
        self,
        settings: Mapping[str, Autoscaling],
        instances: Sequence[Instance],
        loads: Mapping[RankId, RankLoad],
        demands: Sequence[PromptDemand],
        now: float,
    ) -> None:
        self.set_fleet(settings, instances, now)
        active = {each.model: each for each in demands if each.requests_per_second}
        groups: dict[tuple[str, Role], list[Instance]] = {}
        for each in instances:
            groups.setdefault((each.model, each.role), []).append(each)
        for model, roles in self._roles.items():
            prefilling = "prefill" if (model, "prefill") in groups else "mixed"
            for role, estimator in roles.items():
                members = groups.get((model, role))
                group = InstanceGroup.of(members, loads) if members else InstanceGroup()
                prompts = active.get(model) if members and role == prefilling else None
                estimator.update(settings[model], group, prompts, model in active or group.sequences > 0, now)


def _stays(instance: Instance) -> bool:
    return instance.state != "draining" and instance.drain_ends is None
