"""The snapshot file: a header, then one checksummed record for each rank, then an empty record."""

import contextlib
import logging
import os
import struct
from pathlib import Path

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from coordinator.core.fleet import RankId

log = logging.getLogger(__name__)

FORMAT = 1
_MAGIC = b"KVCSNAP\n"
_HEADER = struct.Struct(">8sI")
_RECORD = struct.Struct(">QQ")
"""The length and the XXH3-64 of the msgpack that follows."""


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

    def add(self, saved: SavedRank) -> None:
        self._write(msgspec.msgpack.encode(saved))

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


def read_snapshot(path: Path) -> dict[RankId, SavedRank]:
    """The ranks that come before any damage. It logs, and never raises: a snapshot only saves time."""
    ranks: dict[RankId, SavedRank] = {}
    try:
        with path.open("rb") as file:
            magic, version = _HEADER.unpack(file.read(_HEADER.size))
            if magic != _MAGIC:
                raise ValueError("it is not a snapshot")
            if version != FORMAT:
                raise ValueError(f"it has format {version}, and this release reads format {FORMAT}")
            file_bytes = os.fstat(file.fileno()).st_size
            while True:
                size, checksum = _RECORD.unpack(file.read(_RECORD.size))
                if size > file_bytes or xxh3_64_intdigest(record := file.read(size)) != checksum:
                    raise ValueError("a checksum is wrong")
                if not size:
                    break
                saved = msgspec.msgpack.decode(record, type=SavedRank)
                ranks[saved.rank] = saved
        log.info("read %d ranks from %s; each counts once its engine's replay confirms it", len(ranks), path)
    except FileNotFoundError:
        pass
    except (OSError, ValueError, struct.error, msgspec.DecodeError) as error:
        reason = "it is cut short" if isinstance(error, struct.error) else error
        log.warning(
            "the snapshot %s is damaged or unreadable (%s); %d ranks were read from it", path, reason, len(ranks)
        )
    return ranks
