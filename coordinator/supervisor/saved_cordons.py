"""Keeps the cordons of a `serve` whose conductor ends with it and has no snapshot file."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from coordinator.conductor.snapshot.overrides_file import OverridesFile
from coordinator.config.schema import Listen
from coordinator.core.overrides import CORDON, Override

log = logging.getLogger(__name__)


class SavedCordons:
    """A file in the user's state folder. The inference port's address tells one `serve` of a machine from another."""

    def __init__(self, listen: Listen) -> None:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path(os.environ.get("HOME", "/"), ".local/state"))
        self._file = OverridesFile(folder / "kv-coordinator" / f"{quote(listen.host, safe='')}-{listen.port}")

    def read(self) -> list[Override]:
        if cordons := self._file.read():
            log.info("still cordoned, as %s says: %s", self._file.path, ", ".join(each.target for each in cordons))
        return cordons

    def write(self, overrides: Iterable[Override]) -> None:
        self._file.write([each for each in overrides if each.kind == CORDON and each.value])
