import json
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.core.blocks import block_hashes
from coordinator.core.placement import PromptKeys
from coordinator.core.records import RequestRecord
from coordinator.simulate.trace import TraceRequest, read_trace, read_traces
from coordinator.telemetry.trace_recorder import TraceRecorder


def keys(tokens, block_size=16):
    return PromptKeys("", block_size, len(tokens), block_hashes(tokens, block_size))


def record(path, *prompts, **options):
    recorder = TraceRecorder(path, **options)
    for second, (prompt, scope) in enumerate(prompts):
        usage = {"model": "m", "key_name": "search", "output_tokens": 5}
        recorder.record(RequestRecord(request_id="", started_at=1.7e9 + second, path="", **usage), prompt, scope)
    recorder.close()


@pytest.mark.parametrize("block_size", [1, 16, 128, 528, 1024])
def test_shared_prefixes_and_only_those_survive_recording(tmp_path, block_size):
    prompt = list(range(4000))
    edited = [*prompt[:2200], 9, *prompt[2201:]]
    record(
        tmp_path / "t",
        *((keys(each, block_size), scope) for each, scope in [(prompt, ""), (edited, ""), (prompt, "s")]),
    )
    first, second, salted = read_trace(tmp_path / "t")
    assert (second.arrival_seconds, second.prompt_tokens, second.output_tokens) == (1, 4000, 5)
    assert [a == b for a, b in zip(first.blocks, second.blocks, strict=True)] == [True] * 4 + [False] * 4
    assert set(first.blocks).isdisjoint(salted.blocks)


def test_format_1_is_still_read():
    """The file is as the recorder wrote it: in order of completion, and once with an unknown output length."""
    assert read_trace(Path(__file__).with_name("format-1.trace.jsonl")) == [
        TraceRequest(0.0, 1100, 80, [1, 2, 3]),
        TraceRequest(1.5, 1536, 7, [1, 2, 4]),
        TraceRequest(2.25, 20, 1, [5]),
    ]


def test_format_1_gets_a_warning_for_its_missing_lengths_and_can_be_appended_to(tmp_path):
    (path := tmp_path / "t").write_bytes(Path(__file__).with_name("format-1.trace.jsonl").read_bytes())
    record(path, (keys([1, 2, 3]), ""))
    requests, (warning,) = read_traces([path])
    assert sorted(request.team for request in requests) == ["", "", "", "search"]
    assert warning.startswith("1 of 4 requests have no output length")


def test_replicas_share_prefixes_only_if_they_share_a_key(tmp_path):
    record(tmp_path / "a", prompt := (keys(list(range(1024))), ""))
    (tmp_path / "b.key").write_bytes((tmp_path / "a.key").read_bytes())
    record(tmp_path / "b", prompt)
    record(tmp_path / "c", prompt)
    (first, second), warnings = read_traces([tmp_path / "a", tmp_path / "b"])
    assert (first.blocks, warnings) == (second.blocks, [])
    assert "different keys" in read_traces([tmp_path / "a", tmp_path / "c"]).warnings[0]


def test_an_empty_prompt_does_not_spoil_the_trace(tmp_path):
    record(tmp_path / "t", (keys([]), ""), (keys([1, 2, 3]), ""))
    assert [request.prompt_tokens for request in read_trace(tmp_path / "t")] == [3]


def test_ids_depend_on_a_secret_that_is_not_in_the_trace(tmp_path):
    for name in "ab":
        record(tmp_path / name, (keys(list(range(1024))), ""))
    first, second = (json.loads((tmp_path / name).read_text()) for name in "ab")
    assert set(first) == {
        "version",
        "timestamp",
        "input_length",
        "output_length",
        "model",
        "team",
        "key_id",
        "hash_ids",
    }
    assert set(first["hash_ids"]).isdisjoint(second["hash_ids"])
    assert (tmp_path / "a.key").stat().st_mode & 0o077 == 0


def test_processes_append_whole_lines_and_agree_on_ids(tmp_path):
    program = """
import sys
from coordinator.core.placement import PromptKeys
from coordinator.core.records import RequestRecord
from coordinator.telemetry.trace_recorder import TraceRecorder
recorder = TraceRecorder(sys.argv[1])
for second in range(100):
    request = RequestRecord(request_id="", started_at=second, path="")
    recorder.record(request, PromptKeys("", 512, 512 * 600, bytes(8 * 600)))
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, tmp_path / "t"]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0] * 3
    requests = read_trace(tmp_path / "t")
    assert (len(requests), len({tuple(request.blocks) for request in requests})) == (300, 1)


def test_recording_stops_at_its_limit_with_one_warning(tmp_path, caplog):
    record(tmp_path / "t", *[(keys([1, 2, 3]), "")] * 50, max_bytes=1000)
    assert 800 < (tmp_path / "t").stat().st_size <= 1000
    assert len(read_trace(tmp_path / "t")) < 50
    assert caplog.text.count("stopped recording") == 1
