"""Follows the pods of an InferencePool, and the pool itself."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from coordinator.config.schema import Kubernetes
from coordinator.fleet.sources.kubernetes.follower import Follower
from coordinator.fleet.sources.kubernetes.pod import Pod
from coordinator.fleet.sources.kubernetes.pool import PoolError, PoolSpec

if TYPE_CHECKING:
    from coordinator.fleet.sources.kubernetes.api import Pods


class PoolFollower(Follower):
    """Takes its selector and the pods' ports from a pool, and lists the pods afresh when those change."""

    def __init__(self, model: str, pool: str, settings: Kubernetes, on_change: Callable[[], None]) -> None:
        super().__init__(model, settings, on_change)
        self._pool = pool
        self._spec = PoolSpec()

    async def _follow(self, pods: "Pods") -> None:
        pool_changed = True
        while pool_changed:
            pools = await pods.pools()
            version = pools.metadata.resource_version
            try:
                spec = pools.spec_of(self._pool, pods.namespace)
            except PoolError as error:
                self._failed(str(error))
                pool_changed = await pods.pool_changed(self._pool, None, version)
            else:
                pool_changed = await self._follow_members(pods, spec, version)

    async def _follow_members(self, pods: "Pods", spec: PoolSpec, version: str) -> bool:
        """Until either watch ends. Returns whether the pool has changed."""
        if spec != self._spec:
            self._spec, self._version = spec, None
        pods.selector = spec.label_selector
        watches: list[asyncio.Task[bool | None]] = [
            asyncio.create_task(super()._follow(pods)),
            asyncio.create_task(pods.pool_changed(self._pool, spec, version)),
        ]
        try:
            ended, _ = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for watch in watches:
                watch.cancel()
            await asyncio.gather(*watches, return_exceptions=True)
        return True in [watch.result() for watch in ended]

    def _as_member(self, pod: Pod) -> Pod:
        return self._spec.with_ports(pod)
