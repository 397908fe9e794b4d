"""Feeds the estimator of `desired_instances` from the conductor and the front ends."""

import asyncio
import time

from coordinator.config.schema import Autoscaling
from coordinator.core.fleet import Instance
from coordinator.scheduler.autoscaling.estimator import UPDATE_SECONDS, Estimator
from coordinator.supervisor.fleet_runner import FleetRunner
from engine_adapters.profile import Role


class DesiredInstances:
    """While no conductor reports the demand, the numbers stay as they are."""

    def __init__(self, fleet: FleetRunner) -> None:
        self._fleet = fleet
        self._estimator = Estimator()

    def current(self) -> dict[tuple[str, Role], int]:
        """Empty until the fleet is known, since an autoscaler would act on a 0."""
        if not self._fleet.started or not self._fleet.pods.has_answered:
            return {}
        self._estimator.set_fleet(*self._settings_and_instances(), time.monotonic())
        return self._estimator.desired()

    def asked_for(self, model: str) -> None:
        if not any(name == model for name, _ in self._estimator.desired()):
            self.current()
        self._estimator.asked_for(model, time.monotonic())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(UPDATE_SECONDS)
            status = await self._fleet.conductors.status() if self.current() else None
            if status is not None and status.demands is not None:
                loads = {(rank.instance, rank.dp_rank): rank.load for rank in status.ranks}
                self._estimator.update(*self._settings_and_instances(), loads, status.demands, time.monotonic())

    def _settings_and_instances(self) -> tuple[dict[str, Autoscaling], list[Instance]]:
        view = self._fleet.membership.view()
        return {name: model.autoscaling for name, model in view.models.items()}, list(view.instances.values())
