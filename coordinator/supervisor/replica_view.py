"""What this coordinator hears from its conductors about the other replicas."""

import logging
import os
import socket

from coordinator.fleet.membership import Membership
from coordinator.ipc.conductor import Agreement, SettingConflict
from coordinator.supervisor.conductors import Conductors

log = logging.getLogger(__name__)


class ReplicaView:
    """Takes in the other replicas' overrides, and logs the settings on which we differ from them."""

    def __init__(self, membership: Membership, conductors: Conductors) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self._membership = membership
        self._conductors = conductors
        self._logged: list[SettingConflict] = []
        for link in conductors.links:
            link.on_agreement = self._hear

    @property
    def agreement(self) -> Agreement | None:
        """That of the conductor in charge. None if none answers, or if it is of the first release."""
        return next((link.agreement for link in self._conductors.links if link.is_up), None)

    @property
    def conflicts(self) -> list[SettingConflict]:
        return agreement.conflicts if (agreement := self.agreement) else []

    def _hear(self, agreement: Agreement) -> None:
        self._membership.merge_overrides(agreement.overrides)
        conflicts = self.conflicts
        for conflict in conflicts:
            if conflict not in self._logged:
                log.warning("%s; this replica is %s", conflict.describe(), self.name)
        if self._logged and not conflicts:
            log.info("the replicas agree again")
        self._logged = conflicts
