"""Reads request traces in Mooncake's format: JSON Lines with times, lengths and one id for each block."""

import codecs
import gzip
import math
import random
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from coordinator.telemetry.trace_recorder import TRACE_BLOCK_TOKENS, TRACE_VERSION


class TraceError(ValueError):
    """A trace cannot be read."""


class TraceRequest(NamedTuple):
    """One request of a trace."""

    arrival_seconds: float
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]
    """One number for each block, of which the last may be partial. Equal numbers mean equal prefixes."""


class _Version(msgspec.Struct):
    version: int = 1


class _Row(msgspec.Struct):
    timestamp: float
    input_length: int
    hash_ids: list[int | str]
    output_length: int | None = None


def read_trace(path: Path, block_tokens: int = TRACE_BLOCK_TOKENS) -> list[TraceRequest]:
    """The requests in order of arrival, the first at time 0. The file may be gzipped, or one JSON array."""
    rows = []
    for where, value in _values(path):
        try:
            rows.append(_row(value, block_tokens))
        except ValueError as error:
            raise TraceError(f"{where}: {error}") from None
    if not rows:
        raise TraceError(f"{path}: the trace has no requests")
    rows.sort(key=lambda row: row.timestamp)
    # An id counts only after its own prefix, so ids that are not chained read correctly too.
    numbers: dict[tuple[int, int | str], int] = {}
    requests = []
    for row in rows:
        blocks, parent = [], 0
        for block_id in row.hash_ids:
            parent = numbers.setdefault((parent, block_id), len(numbers) + 1)
            blocks.append(parent)
        seconds = (row.timestamp - rows[0].timestamp) / 1000
        requests.append(TraceRequest(seconds, row.input_length, max(row.output_length or 1, 1), blocks))
    return requests


def paced(
    requests: Sequence[TraceRequest], load: float, jitter_seconds: float = 0.0, seed: int = 0
) -> list[TraceRequest]:
    """Delays each arrival at random, for traces with a coarse clock, then multiplies the arrival rate by `load`."""
    draw = random.Random(seed)
    moved = [
        request._replace(arrival_seconds=(request.arrival_seconds + draw.uniform(0, jitter_seconds)) / load)
        for request in requests
    ]
    return sorted(moved, key=lambda request: request.arrival_seconds)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only numbers are read, so a stray byte in a note of some other encoding does no harm.
    return data.decode("utf-16" if wide else "utf-8", errors="replace")


def _values(path: Path) -> Iterator[tuple[str, object]]:
    text = _text(path).lstrip("\ufeff").rstrip("\x1a")
    if text.lstrip().startswith("["):
        for position, value in enumerate(_decode(text.strip(), str(path), list), start=1):
            yield f"{path}: request {position}", value
        return
    for number, line in enumerate(re.split(r"\r*\n|\r", text), start=1):
        if (line := line.strip().lstrip("\ufeff")) and not line.startswith(("#", "//")):
            yield f"{path}:{number}", _decode(line, f"{path}:{number}", dict)


def _decode(text: str, where: str, kind: type[list[object]] | type[dict[str, object]]) -> Sequence[object]:
    try:
        value: Sequence[object] = msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{where}: {error}; a trace has one JSON object on each line") from None
    return value


def _row(value: object, block_tokens: int) -> _Row:
    if not isinstance(value, dict):
        raise ValueError("expected an object with timestamp, input_length, output_length and hash_ids")
    fields = {key.strip().lower(): item for key, item in value.items()}
    # A newer version may have other fields, so it is looked at before them.
    if (version := msgspec.convert(fields, _Version, strict=False).version) > TRACE_VERSION:
        raise ValueError(f"trace version {version} is newer than this release reads ({TRACE_VERSION})")
    row = msgspec.convert(fields, _Row, strict=False)
    if not math.isfinite(row.timestamp):
        raise ValueError("timestamp must be a number of milliseconds")
    if row.input_length < 1 or (row.output_length or 0) < 0:
        raise ValueError("input_length must be at least 1, and output_length cannot be negative")
    if not row.input_length // block_tokens <= len(row.hash_ids) <= -(-row.input_length // block_tokens):
        raise ValueError(
            f"{len(row.hash_ids)} hash_ids do not fit {row.input_length} tokens in blocks of {block_tokens}; "
            "give the trace's block size with --trace-block-tokens"
        )
    row.hash_ids = [int(each) if isinstance(each, str) and each.isdecimal() else each for each in row.hash_ids]
    return row
