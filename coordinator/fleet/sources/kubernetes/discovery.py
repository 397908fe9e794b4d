"""Makes each model's `kubernetes` section a source of the membership."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from coordinator.config.schema import Kubernetes, ModelConfig
from coordinator.fleet.member import Wanted
from coordinator.fleet.membership import Membership
from coordinator.fleet.sources.kubernetes.follower import Follower
from coordinator.fleet.sources.kubernetes.plan import PodPlan, plan_fleet
from coordinator.fleet.sources.kubernetes.pool_follower import PoolFollower

log = logging.getLogger(__name__)

COALESCE_SECONDS = 0.1
RECHECK_SECONDS = 5.0
"""How soon an instance is asked for again if it was refused, or removed by someone else."""


class PodSource:
    """Keeps one model's instances in step with its pods."""

    def __init__(self, name: str, model: ModelConfig, settings: Kubernetes, membership: Membership) -> None:
        self.model = model
        self.label = f"kubernetes:{name}"
        self.plan = PodPlan()
        self._name = name
        self._settings = settings
        self._membership = membership
        self._stale = asyncio.Event()
        if settings.inference_pool is None:
            self.follower = Follower(name, settings, self._stale.set)
        else:
            self.follower = PoolFollower(name, settings.inference_pool, settings, self._stale.set)
            self._settings = replace(settings, every_pod_serves=True)
        self._told: dict[str, tuple[int, ...]] = {}
        self._asked: list[Wanted] | None = None
        self._refusals: list[str] = []
        self._problems: set[str] = set()

    @property
    def has_answered(self) -> bool:
        return self._asked is not None or (self.follower.was_tried and self.follower.pods is None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.follower.run())
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RECHECK_SECONDS):
                        await self._stale.wait()
                if self._stale.is_set() or not self._all_joined():
                    self._stale.clear()
                    self._apply()
                await asyncio.sleep(COALESCE_SECONDS)

    def fleet_changed(self) -> None:
        if self._told_ranks() != self._told:
            self._stale.set()

    def _told_ranks(self) -> dict[str, tuple[int, ...]]:
        members = self._membership.members
        facts = {name: member.facts for name, member in members.items() if member.source == self.label}
        return {name: known.ranks for name, known in facts.items() if known and known.ranks}

    def _all_joined(self) -> bool:
        members = self._membership.members.values()
        joined = sum(one.source == self.label and not one.draining for one in members)
        return joined == len(self._asked or ()) and not self._refusals

    def _apply(self) -> None:
        if self.follower.pods is None:
            return
        self._told = self._told_ranks()
        self.plan = plan_fleet(self.follower.pods.values(), self._settings, self._told, self.plan.instances)
        listed = (
            Wanted(one, self._name, self.model, self.plan.drain_ends.get(one.id or "")) for one in self.plan.instances
        )
        wanted = [one for one in listed if one.drain_ends is None or one.drain_ends > time.time()]
        problems = set(self.plan.problems)
        if wanted != self._asked or not self._all_joined():
            self._asked = wanted
            self._refusals = self._membership.set_source(self.label, wanted)
        problems.update(f"a pod is left out, or left as it was: {why}" for why in self._refusals)
        for problem in sorted(problems - self._problems):
            log.warning("model %s: %s", self._name, problem)
        self._problems = problems


class PodDiscovery:
    """Runs one PodSource for each model that has a `kubernetes` section."""

    def __init__(
        self, membership: Membership, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    ) -> None:
        self.sources: dict[str, PodSource] = {}
        """By model."""
        self._membership = membership
        self._spawn = spawn
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def has_answered(self) -> bool:
        """Whether every first list has reached the membership, or has failed."""
        return all(source.has_answered for source in self.sources.values())

    def follow(self) -> None:
        """To be called at the start, and after any change to the settings or the members."""
        models = {model.name: model for model in self._membership.config.models if model.name and model.kubernetes}
        for name, source in list(self.sources.items()):
            if models.get(name) != source.model:
                # Under changed settings the instances stay until the new list, so a reload costs no index.
                self._tasks.pop(name).cancel()
                del self.sources[name]
            if name not in models:
                self._membership.set_source(source.label, [])
        for name, model in models.items():
            if name in self.sources:
                self.sources[name].fleet_changed()
            elif model.kubernetes is not None:
                self.sources[name] = PodSource(name, model, model.kubernetes, self._membership)
                self._tasks[name] = self._spawn(self.sources[name].run())
