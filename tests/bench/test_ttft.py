import json
import subprocess
import sys
from pathlib import Path


def test_the_socket_replay_finds_the_hits_that_the_trace_has(tmp_path):
    """Six chats of two turns, so that no two share a rank. The second turns reuse 4 of their 8 blocks and a bit."""
    rows = [
        {
            "timestamp": 60_000 * turn + 1000 * chat,
            "input_length": 512 * 4 * (turn + 1) + 32,
            "output_length": 9,
            "hash_ids": [*range(100 * chat, 100 * chat + 4 * (turn + 1)), 5000 + 10 * chat + turn],
        }
        for turn in range(2)
        for chat in range(6)
    ]
    (tmp_path / "conversation_trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--workloads", "light", "--routers", "kv-coordinator", "--speed", "10"]
    outputs = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    command = [sys.executable, "-m", "bench.ttft", tmp_path, *flags, *outputs]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    (comparison,) = json.loads((tmp_path / "out.json").read_text())["comparisons"]
    real, simulated, *formulas = comparison["runs"]
    assert real["summary"]["unserved"] == 0
    assert real["summary"]["cached_share"] == simulated["summary"]["cached_share"] == 64 / (65 + 129)
    assert [run["simulated"] for run in formulas] == [True, True]
    assert (tmp_path / "out.png").stat().st_size
