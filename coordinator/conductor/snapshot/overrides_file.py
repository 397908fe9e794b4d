"""Keeps the overrides in a JSON file beside the snapshot. Unlike the index, they are written as soon as they change."""

import codecs
import logging
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from coordinator.core.overrides import Override

log = logging.getLogger(__name__)

FORMAT = 1


class _Document(Struct):
    version: int
    overrides: list[Override]


class OverridesFile:
    """It logs a failure and never raises, since the supervisors have copies."""

    def __init__(self, snapshot_file: Path) -> None:
        self.path = snapshot_file.with_name(snapshot_file.name + ".overrides")
        self._saved: list[Override] = []

    def read(self) -> list[Override]:
        try:
            document = msgspec.json.decode(self.path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_Document)
            if document.version != FORMAT:
                raise ValueError(f"it has format {document.version}, and this release reads format {FORMAT}")
        except FileNotFoundError:
            return []
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            log.warning("cannot read %s, so earlier cordons and other overrides are not known: %s", self.path, error)
            return []
        self._saved = document.overrides
        return document.overrides

    def write(self, overrides: list[Override]) -> None:
        if overrides == self._saved:
            return
        self._saved = overrides
        partial = self.path.with_name(self.path.name + ".partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with os.fdopen(os.open(partial, flags, 0o600), "wb") as file:
                file.write(msgspec.json.encode(_Document(FORMAT, overrides)))
            partial.replace(self.path)
        except OSError as error:
            log.warning("cannot write %s, so cordons may not outlast a restart: %s", self.path, error)
