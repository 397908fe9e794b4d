"""Reads request traces in Mooncake's format: JSON Lines with times, lengths and one id for each block."""

import codecs
import gzip
import math
import random
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from coordinator.telemetry.trace_recorder import TRACE_BLOCK_TOKENS, TRACE_VERSION

UNITS_PER_SECOND = {"s": 1, "ms": 1000, "us": 10**6, "ns": 10**9}
_UNIT_NAMES = {"s": "seconds", "us": "microseconds", "ns": "nanoseconds"}
_CLOCK_SECONDS = (1e9, 1e10)
"""The range of a wall clock, from the year 2001 on."""
_LIKELY_REQUESTS_PER_SECOND = 100
_LIKELY_SECONDS = 100
"""A day that is timed in seconds and read as milliseconds lasts less than this."""
_MIN_JUDGED_REQUESTS = 5


class TraceError(ValueError):
    """A trace cannot be read."""


class TraceRequest(NamedTuple):
    """One request of a trace."""

    arrival_seconds: float
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]
    """One number for each block, of which the last may be partial. Equal numbers mean equal prefixes."""
    team: str = ""


class Trace(NamedTuple):
    """Requests in order of arrival, the first at time 0, and the reasons to doubt what is made of them."""

    requests: list[TraceRequest]
    warnings: list[str]


class _Version(msgspec.Struct):
    version: int = 1


class _Row(msgspec.Struct):
    timestamp: float
    input_length: int
    hash_ids: list[int | str]
    output_length: int | None = None
    model: object = None
    team: object = None
    key_id: object = None
    """These three are taken only if they are text: other tools' traces may use the names for something else."""


def read_trace(path: Path, block_tokens: int = TRACE_BLOCK_TOKENS) -> list[TraceRequest]:
    return read_traces([path], block_tokens).requests


def read_traces(
    paths: Sequence[Path],
    block_tokens: int = TRACE_BLOCK_TOKENS,
    model: str | None = None,
    time_unit: str | None = None,
    default_output_tokens: int | None = None,
) -> Trace:
    """Reads the files as one trace, with one clock and one set of ids. Each may be gzipped, or one JSON array."""
    rows: list[_Row] = []
    warnings: list[str] = []
    for number, path in enumerate(paths):
        if path.resolve() in [each.resolve() for each in paths[:number]]:
            raise TraceError(f"{path}: the file is given twice")
        if own := _rows(path, block_tokens):
            units_per_second = UNITS_PER_SECOND[time_unit or _time_unit(path, own, warnings)]
            for row in own:
                row.timestamp *= 1000 / units_per_second
            rows += own
    if not rows:
        raise TraceError(f"{', '.join(map(str, paths))}: the trace has no requests")
    rows = _of_model(rows, model, warnings)
    if len({_text_or_empty(row.key_id) for row in rows} - {""}) > 1:
        warnings.append(
            "these requests were recorded with different keys, so the prefixes that they share are not all seen and "
            "the cached share is too low; give every recorder a copy of one .key file"
        )
    if default_output_tokens is None and (missing := sum(row.output_length is None for row in rows)):
        warnings.append(
            f"{missing:,} of {len(rows):,} requests have no output length and count as 1 token, so decoding is left "
            "out and a fleet looks faster than it is; record the trace again, or give --default-output-tokens"
        )
    return Trace(_requests(rows, default_output_tokens or 1), warnings)


def _rows(path: Path, block_tokens: int) -> list[_Row]:
    if path.suffix == ".key":
        raise TraceError(f"{path}: this is a recording's secret, not a trace; leave it out")
    rows = []
    for where, value in _values(path):
        try:
            rows.append(_row(value, block_tokens))
        except ValueError as error:
            raise TraceError(f"{where}: {error}") from None
    return rows


def _time_unit(path: Path, rows: list[_Row], warnings: list[str]) -> str:
    """A wall clock shows its unit by its size. Times from zero do not, and are only doubted."""
    first, last = min(row.timestamp for row in rows), max(row.timestamp for row in rows)
    for unit, name in _UNIT_NAMES.items():
        if _CLOCK_SECONDS[0] <= first / UNITS_PER_SECOND[unit] < _CLOCK_SECONDS[1]:
            warnings.append(
                f"{path}: its timestamps look like a clock in {name}, not milliseconds, and are read so; "
                "--trace-time-unit settles it"
            )
            return unit
    seconds = (last - first) / 1000
    is_dense = seconds < _LIKELY_SECONDS and len(rows) > _LIKELY_REQUESTS_PER_SECOND * seconds
    is_brief_and_fractional = 10 * seconds < _LIKELY_SECONDS and any(row.timestamp % 1 for row in rows)
    is_clock = first / 1000 >= _CLOCK_SECONDS[0]
    if seconds and len(rows) >= _MIN_JUDGED_REQUESTS and (is_dense or is_brief_and_fractional) and not is_clock:
        warnings.append(
            f"{path}: timestamps are read as milliseconds, so all {len(rows):,} requests come within {seconds:.3g} s; "
            "if they are in seconds, give --trace-time-unit s"
        )
    return "ms"


def _of_model(rows: list[_Row], model: str | None, warnings: list[str]) -> list[_Row]:
    counts = Counter(filter(None, (_text_or_empty(row.model) for row in rows)))
    found = ", ".join(f"{name!r} ({count:,})" for name, count in counts.most_common(10))
    if model is None:
        if len(counts) > 1:
            warnings.append(f"the requests for {found} all go to one fleet; choose one with --model")
        return rows
    if model not in counts:
        raise TraceError(f"no request is for the model {model!r}; the trace names {found or 'none'}")
    if unnamed := len(rows) - counts.total():
        warnings.append(f"{unnamed:,} of {len(rows):,} requests name no model, and are left out")
    return [row for row in rows if row.model == model]


def _requests(rows: list[_Row], default_output_tokens: int) -> list[TraceRequest]:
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
        output_tokens = default_output_tokens if row.output_length is None else max(row.output_length, 1)
        requests.append(TraceRequest(seconds, row.input_length, output_tokens, blocks, _text_or_empty(row.team)))
    return requests


def _text_or_empty(value: object) -> str:
    return value if isinstance(value, str) else ""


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
    # A stray byte in a note or a name of some other encoding does no harm.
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
