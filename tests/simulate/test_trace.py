import gzip
import json

import pytest

from coordinator.simulate.summary import pooled_share
from coordinator.simulate.trace import TraceError, TraceRequest, paced, read_trace

ROWS = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 7, "hash_ids": [10, 11, 12]},
    {"timestamp": 6500, "input_length": 1025, "output_length": 0, "hash_ids": [10, 13, 12]},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
EXPECTED = [TraceRequest(0.0, 1100, 7, [1, 2, 3]), TraceRequest(1.5, 1025, 1, [1, 4, 5])]


def read(tmp_path, data, **options):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_trace(path, **options)


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        LINES.rstrip(),
        LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("\n", "\r"),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode(), mtime=0),
        "# a note\n" + LINES,
        LINES.upper(),
        "".join(reversed(LINES.splitlines(keepends=True))),
        json.dumps(ROWS, indent=2),
        LINES.replace("1100", '"1100"').replace("1025", "1025.0").replace("[10, 11", '["10", 11'),
        LINES.replace("{", '{"note": "café", ').encode("cp1252"),
    ],
    ids=range(13),
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == EXPECTED


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 1, "input_len', "one JSON object on each line"),
        ("timestamp,input_length", "one JSON object on each line"),
        ('{"timestamp": 1, "hash_ids": []}', "input_length"),
        ('{"timestamp": "noon", "input_length": 5, "hash_ids": [1]}', "timestamp"),
        ('{"timestamp": "nan", "input_length": 5, "hash_ids": [1]}', "timestamp"),
        ('{"timestamp": 1, "input_length": -5, "hash_ids": [1]}', "at least 1"),
        ('{"timestamp": 1, "input_length": 64, "hash_ids": [1, 2, 3, 4]}', "--trace-block-tokens"),
        ('{"version": 3, "arrival": 1}', "newer"),
    ],
)
def test_an_error_names_the_line_and_the_cause(tmp_path, line, cause):
    with pytest.raises(TraceError, match=rf"trace\.jsonl:4: .*{cause}"):
        read(tmp_path, LINES + "\n" + line)


def test_an_empty_missing_or_cut_file_is_an_error(tmp_path):
    with pytest.raises(TraceError, match="no requests"):
        read(tmp_path, "\n")
    with pytest.raises(TraceError, match="No such file"):
        read_trace(tmp_path / "absent")
    with pytest.raises(TraceError, match="ended before"):
        read(tmp_path, gzip.compress(LINES.encode())[:-10])


def test_load_multiplies_the_arrival_rate():
    assert [request.arrival_seconds for request in paced(EXPECTED, 3)] == [0, 0.5]
    assert paced(EXPECTED, 1, 3, seed=1) == paced(EXPECTED, 1, 3, seed=1) != paced(EXPECTED, 1, 3, seed=2)


def test_the_pooled_cache_evicts_the_tail_of_the_oldest_prompt_first():
    requests = [TraceRequest(0, 21, 1, blocks) for blocks in ([1, 2, 9], [3, 4, 9], [1, 2, 9])]
    assert [round(63 * pooled_share(requests, blocks, 10)) for blocks in (2, 3, 4)] == [0, 10, 20]
