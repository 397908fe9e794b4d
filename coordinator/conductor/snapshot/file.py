"""The snapshot file: a header, then one checksummed record for each rank, then an empty record.

Turns that are known by content may follow in the same form, with a header and a format number of their own. A release
that does not know them reads no further than the ranks.
"""

import contextlib
import logging
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from coordinator.conductor.snapshot.turn_dump import TurnDump
from coordinator.core.fleet import RankId

log = logging.getLogger(__name__)

FORMAT = 1
_MAGIC = b"KVCSNAP\n"
TURNS_FORMAT = 1
_TURNS_MAGIC = b"KVCTURN\n"
_HEADER = struct.Struct(">8sI")
_RECORD = struct.Struct(">QQ")
"""The length and the XXH3-64 of the msgpack that follows."""
_UNREADABLE = (OSError, ValueError, struct.error, msgspec.DecodeError)


class SavedRank(Struct):
    """One rank's record in a snapshot file."""

    rank: RankId
    model: str
    tenant: str
    seq: int
    digest: int
    """Of the last batch applied. The blocks count only if the engine replays that very batch."""
    dump: bytes


class SnapshotWriter:
    """Writes a snapshot with blocking calls, and replaces the old file only on `commit`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(path.name + ".partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        # Block hashes and salts say something about prompts, so the file is private.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        self._file = os.fdopen(os.open(self._partial, flags, 0o600), "wb")
        self._file.write(_HEADER.pack(_MAGIC, FORMAT))
        self._has_turns = False

    def add(self, saved: SavedRank) -> None:
        self._write(msgspec.msgpack.encode(saved))

    def add_turns(self, turns: list[TurnDump]) -> None:
        """After the last rank."""
        if not self._has_turns:
            self._has_turns = True
            self._write(b"")
            self._file.write(_HEADER.pack(_TURNS_MAGIC, TURNS_FORMAT))
        self._write(msgspec.msgpack.encode(turns))

    def commit(self) -> None:
        self._write(b"")
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        self._spare_other_file()
        self._partial.replace(self._path)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._partial.unlink(missing_ok=True)

    def _spare_other_file(self) -> None:
        """The path may be a slip of the hand, or hold a later release's snapshot."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            if not _HEADER.pack(_MAGIC, FORMAT).startswith(file.read(_HEADER.size)):
                spared = self._path.replace(self._path.with_name(self._path.name + ".old"))
                log.warning("%s was not a snapshot of this release's format; it is now %s", self._path, spared)

    def _write(self, record: bytes) -> None:
        self._file.write(_RECORD.pack(len(record), xxh3_64_intdigest(record)))
        self._file.write(record)


def read_snapshot(path: Path, turns: list[TurnDump] | None = None) -> dict[RankId, SavedRank]:
    """The ranks that come before any damage, and likewise adds to `turns`. It logs, and never raises."""
    ranks: dict[RankId, SavedRank] = {}
    try:
        with path.open("rb") as file:
            for record in _records(file, _MAGIC, FORMAT):
                saved = msgspec.msgpack.decode(record, type=SavedRank)
                ranks[saved.rank] = saved
            log.info("read %d ranks from %s; each counts once its engine's replay confirms it", len(ranks), path)
            if turns is not None and file.peek(1):
                _read_turns(file, path, turns)
    except FileNotFoundError:
        pass
    except _UNREADABLE as error:
        log.warning(
            "the snapshot %s is damaged or unreadable (%s); %d ranks were read from it", path, _cause(error), len(ranks)
        )
    return ranks


def _read_turns(file: BinaryIO, path: Path, turns: list[TurnDump]) -> None:
    try:
        for record in _records(file, _TURNS_MAGIC, TURNS_FORMAT):
            turns += msgspec.msgpack.decode(record, type=list[TurnDump])
    except _UNREADABLE as error:
        log.warning(
            "the conversations in %s are damaged or unreadable (%s); %d were read", path, _cause(error), len(turns)
        )


def _records(file: BinaryIO, magic: bytes, known_format: int) -> Iterator[bytes]:
    found, version = _HEADER.unpack(file.read(_HEADER.size))
    if found != magic:
        raise ValueError("it is not a snapshot")
    if version != known_format:
        raise ValueError(f"it has format {version}, and this release reads format {known_format}")
    file_bytes = os.fstat(file.fileno()).st_size
    while True:
        size, checksum = _RECORD.unpack(file.read(_RECORD.size))
        if size > file_bytes or xxh3_64_intdigest(record := file.read(size)) != checksum:
            raise ValueError("a checksum is wrong")
        if not size:
            return
        yield record


def _cause(error: Exception) -> str:
    return "it is cut short" if isinstance(error, struct.error) else str(error)
