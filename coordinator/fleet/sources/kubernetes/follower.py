"""Keeps a copy of the pods that match one selector: a list, then watches, then a list again."""

import asyncio
import importlib
import logging
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from coordinator.config.schema import Kubernetes
from coordinator.fleet.sources.kubernetes.pod import Pod
from coordinator.fleet.sources.kubernetes.pool import PoolError

if TYPE_CHECKING:
    from coordinator.fleet.sources.kubernetes.api import Pods

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.25
LAST_RETRY_SECONDS = 8.0
RELIST_SECONDS = 600.0
"""Bounds the life of any error that a watch cannot show, such as a store that was restored from a backup."""
GONE = 410


class Follower:
    """Keeps a current list of one model's pods, by listing and then watching them."""

    def __init__(self, model: str, settings: Kubernetes, on_change: Callable[[], None]) -> None:
        self.pods: dict[str, Pod] | None = None
        """None until the first list. While the API server is away, the last known pods stay."""
        self.is_current = False
        self.was_tried = False
        self._model = model
        self._settings = settings
        self._on_change = on_change
        self._version: str | None = None
        self._listed_at = 0.0
        self._error: str | None = None

    async def run(self) -> None:
        # The library takes most of a second to import.
        api = await asyncio.to_thread(importlib.import_module, "coordinator.fleet.sources.kubernetes.api")
        retry_seconds = FIRST_RETRY_SECONDS
        while True:
            began = time.monotonic()
            try:
                async with api.connect(self._settings) as pods:
                    await self._follow(pods)
            except api.KubernetesError as error:
                self._version = None
                if error.code == GONE:
                    log.info("model %s: the pod watch is too far behind to resume (410); listing again", self._model)
                else:
                    self._failed(str(error))
            except PoolError as error:
                self._failed(str(error))
            except Exception as error:  # Kubeconfigs, credential plug-ins and the network each have their own.
                self._failed(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
            if time.monotonic() - began > LAST_RETRY_SECONDS:
                retry_seconds = FIRST_RETRY_SECONDS
            await asyncio.sleep(retry_seconds * random.uniform(0.5, 1))
            retry_seconds = min(2 * retry_seconds, LAST_RETRY_SECONDS)

    async def _follow(self, pods: "Pods") -> None:
        if self.pods is None or self._version is None or time.monotonic() - self._listed_at > RELIST_SECONDS:
            is_first = self.pods is None
            listed, self._version = await pods.list()
            self.pods = {name: self._as_member(pod) for name, pod in listed.items()}
            self._listed_at = time.monotonic()
            if is_first:
                line = "model %s: %d pods in namespace %s match %s"
                level = logging.INFO if self.pods else logging.WARNING
                log.log(level, line, self._model, len(self.pods), pods.namespace, pods.selector)
            self._on_change()
        async with pods.watch(self._version) as changes:
            if self._error is not None:
                log.info("model %s: following its pods again", self._model)
            self.is_current, self.was_tried, self._error = True, True, None
            async for kind, pod in changes:
                self._version = pod.metadata.resource_version
                if kind == "DELETED":
                    self.pods.pop(pod.name, None)
                elif kind != "BOOKMARK":
                    self.pods[pod.name] = self._as_member(pod)
                self._on_change()

    def _as_member(self, pod: Pod) -> Pod:
        return pod

    def _failed(self, error: str) -> None:
        if error != self._error:
            log.warning("model %s: cannot follow its pods, so its instances stay as they are: %s", self._model, error)
        self.is_current, self.was_tried, self._error = False, True, error
