"""Tells the supervisors, the log and the disk what the replicas agree on."""

import logging
from pathlib import Path
from typing import cast

from coordinator.conductor.server.link import ClientLink
from coordinator.conductor.server.replicas import Replicas
from coordinator.conductor.snapshot.overrides_file import OverridesFile
from coordinator.ipc.conductor import Agreement

log = logging.getLogger(__name__)


class ReplicaSync:
    """Sends each supervisor the agreement whenever it differs from the last that it was sent."""

    def __init__(self, replicas: Replicas, snapshot_file: Path | None) -> None:
        self._replicas = replicas
        self._file = OverridesFile(snapshot_file) if snapshot_file else None
        self._last = Agreement([], [], [])
        self._told: set[ClientLink] = set()
        if self._file is not None:
            replicas.overrides.merge(self._file.read())

    def publish(self, now: float) -> None:
        agreement = self._replicas.agreement(now)
        if agreement != self._last:
            for conflict in agreement.conflicts:
                if conflict not in self._last.conflicts:
                    log.warning("%s", conflict.describe())
            if self._file is not None:
                self._file.write(agreement.overrides)
            self._last, self._told = agreement, set()
        listeners = set(cast(list[ClientLink], self._replicas.listeners()))
        for link in listeners - self._told:
            link.send(agreement)
        self._told = listeners
