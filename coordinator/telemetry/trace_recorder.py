"""Records traffic as a trace in Mooncake's format: times, lengths, teams, models and block ids, never text."""

import contextlib
import hashlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

import msgspec

from coordinator.core.blocks import HASH_BYTES
from coordinator.core.placement import PromptKeys
from coordinator.core.records import RequestRecord

TRACE_VERSION = 2
TRACE_BLOCK_TOKENS = 512
MAX_TRACE_BYTES = 1 << 30
MAX_SAMPLES = 256
"""The most lines for one request, since its client chooses `n`."""
KEY_BYTES = 32
ID_BYTES = 6
"""Small enough for tools that read JSON numbers as doubles."""

log = logging.getLogger(__name__)


class TraceRecorder:
    """Several processes may append to one file. Their ids agree through a secret in `<path>.key`.

    Without that secret, nobody can test a guessed prompt against the trace.
    """

    def __init__(self, path: str | Path, max_bytes: int = MAX_TRACE_BYTES) -> None:
        """Raises OSError if the trace or its key cannot be written."""
        self._path = Path(path)
        self._max_bytes = max_bytes
        self._key = _shared_key(self._path.with_name(self._path.name + ".key"))
        self._key_id = hashlib.blake2b(key=self._key, person=b"key id", digest_size=4).hexdigest()
        self._file: int | None = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def record(
        self, request: RequestRecord, keys: PromptKeys, scope: str = "", prompts: int = 1, samples: int = 1
    ) -> None:
        """Writes a line for each sample of the one prompt that has `keys`, with the mean length of a sequence.

        `scope` tells apart caches that equal tokens do not share: the model, the adapter and the salt.
        """
        # An engine may accept an empty prompt, but a trace that holds one cannot be replayed.
        if self._file is None or not keys.tokens:
            return
        row = {
            "version": TRACE_VERSION,
            "timestamp": round(request.started_at * 1000),
            "input_length": keys.tokens,
            "output_length": request.output_tokens and round(request.output_tokens / (prompts * samples)),
            "model": request.model,
            "team": request.key_name,
            "key_id": self._key_id,
            "hash_ids": self._block_ids(keys, scope),
        }
        lines = (msgspec.json.encode(row) + b"\n") * min(samples, MAX_SAMPLES)
        try:
            if os.fstat(self._file).st_size + len(lines) > self._max_bytes:
                raise OSError(f"it has reached its limit of {self._max_bytes} bytes")
            # One write to a file opened for appending is never interleaved with another process's.
            os.write(self._file, lines)
        except OSError as error:
            log.warning("stopped recording to %s: %s", self._path, error)
            self.close()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _block_ids(self, keys: PromptKeys, scope: str) -> list[int]:
        chain = hashlib.blake2b(msgspec.json.encode(scope), key=self._key, digest_size=ID_BYTES)
        ids, done_bytes = [], 0
        for end in range(TRACE_BLOCK_TOKENS, keys.tokens + TRACE_BLOCK_TOKENS, TRACE_BLOCK_TOKENS):
            end_bytes = -(-end // keys.block_size) * HASH_BYTES
            if end_bytes > len(keys.hashes):
                # Tokens with no hash, after an image or in the last block, are shared with nobody.
                ids.append(secrets.randbits(8 * ID_BYTES))
                continue
            chain.update(keys.hashes[done_bytes:end_bytes] + b"/")
            done_bytes = end_bytes
            ids.append(int.from_bytes(chain.digest()))
        return ids


def _shared_key(path: Path) -> bytes:
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(secrets.token_bytes(KEY_BYTES))
            draft.flush()
            # A link appears whole or not at all, and the first process to make it wins.
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    key = path.read_bytes()
    if len(key) != KEY_BYTES:
        raise OSError(f"{path} is not a trace key; remove it to start a new one")
    return key
