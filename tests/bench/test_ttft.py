import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import uvloop

from bench import namespace
from bench.ttft import report, results, scaled
from bench.ttft.replay import EngineTotals, Replay
from bench.ttft.results import Plan, Run
from coordinator.simulate.agents import ClosedLoop
from coordinator.simulate.summary import Summary
from coordinator.simulate.trace import TraceRequest


def test_the_socket_replay_finds_the_hits_that_the_trace_has(tmp_path):
    """Six chats of two turns. The second turns reuse 4 of their 8 blocks and a bit, and nothing else is cached."""
    if not namespace.available():
        pytest.skip("the benchmark needs a network namespace")
    rows = [
        {
            "timestamp": 40_000 * turn + 1000 * chat,
            "input_length": 512 * 4 * (turn + 1) + 32,
            "output_length": 9,
            "hash_ids": [*range(100 * chat, 100 * chat + 4 * (turn + 1)), 5000 + 10 * chat + turn],
        }
        for turn in range(2)
        for chat in range(6)
    ]
    (tmp_path / "conversation_trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--workloads", "light", "--routers", "kv-coordinator", "--speed", "10"]
    command = [sys.executable, "-m", "bench.ttft", tmp_path, tmp_path / "results", *flags]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    (run,) = results.load(tmp_path / "results")
    assert (run.summary.requests, run.summary.unserved, run.refusals) == (12, 0, 0)
    assert run.summary.cached_share == pytest.approx(64 / (65 + 129))


def test_scaled_prompts_share_what_the_trace_shares_as_ids_and_as_text():
    short, long = TraceRequest(0, 1100, 1, [1, 2, 3]), TraceRequest(0, 2048, 330, [1, 2, 4, 5])
    first, second = (json.loads(scaled.body(request, as_ids=True)) for request in (short, long))
    assert (len(first["prompt"]), first["max_tokens"], len(second["prompt"]), second["max_tokens"]) == (35, 1, 64, 11)
    assert first["prompt"][:32] == second["prompt"][:32] and first["prompt"][32:] != second["prompt"][32:35]
    text = json.loads(scaled.body(short, as_ids=False))["prompt"]
    assert text.split() == [scaled.VOCABULARY[number] for number in first["prompt"]]


class RefusesEachOnce:
    """Stands for a router whose engines compute a quarter of each prompt, in two requests."""

    def __init__(self):
        self.seen, self.served = set(), 0

    async def complete(self, body, output_tokens, on_first_token):
        if body not in self.seen:
            self.seen.add(body)
            return False
        self.served += 1
        on_first_token()
        return True

    def totals(self):
        return EngineTotals(1000 + 8 * self.served, 2 * self.served)

    def close(self):
        pass


def test_a_refused_request_is_sent_again_and_waits_from_its_first_try(monkeypatch):
    monkeypatch.setattr("bench.ttft.replay.OVERLOADED_SECONDS", 1e9)
    router = RefusesEachOnce()
    replay = Replay(router, 100, partial(scaled.body, as_ids=True), router.totals)
    summary = uvloop.run(replay.open_loop([TraceRequest(0, 1024, 1, [block, 9]) for block in range(5)]))
    assert (summary.requests, summary.unserved, replay.refusals) == (5, 0, 5)
    assert summary.median_seconds > 9
    assert (summary.cached_share, replay.engine_requests_each) == (0.75, 2)


def test_a_failure_of_the_client_ends_a_closed_loop():
    class Broken(RefusesEachOnce):
        async def complete(self, *_):
            raise RuntimeError("the router answers 400")

    router = Broken()
    playing = Replay(router, 1, partial(scaled.body, as_ids=True), router.totals).closed_loop(
        [TraceRequest(0, 9, 1, [1])], ClosedLoop(1, 0)
    )
    with pytest.raises(ExceptionGroup):
        uvloop.run(playing)


def test_results_add_up_and_are_compared_with_the_best_peer(tmp_path, capsys):
    def save(workload, router, mean, **fields):
        summary = Summary(100, 0, 0.5, mean, mean / 2, 10 * mean, 99, None)
        results.save(Run(plan=Plan(workload, router, 6), summary=summary, **fields), tmp_path)

    save("agent", "kv-coordinator", 9)
    save("agent", "kv-coordinator", 2)
    save("agent", "kv-coordinator:no-slices", 3)
    save("agent", "dynamo:tuned", 4, events_applied_share=0.4)
    save("agent", "dynamo:default", 20, machine_cpu_share=0.9)
    save("agent", "smg:cache_aware", 1, overloaded=True)
    save("agents-64", "kv-coordinator", 1, turns_per_minute=200)
    report.main([str(tmp_path), "--plots", str(tmp_path)])
    text = capsys.readouterr().out
    assert text.count("| dynamo tuned | 0.50 | 0.50 | 0.50 |") == 1 and "9.00" not in text
    assert "| agents-64 | kv-coordinator | 200 | 0.500 |" in text
    assert all(note in text for note in ("applied only 40.0%", "CPU-bound", "overloaded, cut off after 100"))
    assert (tmp_path / "ttft.png").stat().st_size and (tmp_path / "agents.png").stat().st_size
