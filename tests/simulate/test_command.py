import json
from pathlib import Path

import pytest

from coordinator.cli import main
from coordinator.simulate.speeds import Speed, read_speeds


@pytest.fixture
def trace(tmp_path):
    """Twelve chats of four turns, a request every 0.2 s: about two ranks' worth of prefill."""
    rows = [
        {
            "timestamp": 200 * (12 * turn + chat),
            "input_length": 512 * 6 * (turn + 1) + 1,
            "output_length": 3,
            "hash_ids": [100 * chat + block for block in range(6 * (turn + 1))],
        }
        for turn in range(4)
        for chat in range(12)
    ]
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def simulate(*words):
    try:
        return main(["simulate", *map(str, words)])
    except SystemExit as stop:
        return stop.code


def test_every_policy_is_compared_by_default(trace, capsys):
    assert simulate(trace, "--ranks", 5) == 0
    rows = {words[0]: words for line in capsys.readouterr().out.splitlines() if (words := line.split())}
    assert (rows["predicted_latency"][1], rows["round_robin"][1]) == ("0.600", "0.000")
    assert {"kv_cache_affinity", "load_balance"} <= rows.keys()


def test_a_sweep_names_the_smallest_fleet_and_writes_json_and_a_plot(trace, tmp_path, capsys):
    sweep = ["--policy", "predicted_latency", "--ranks", "1,3", 6, "--pd-ratio", "mixed", "2:1", "--load", 1, 50]
    outputs = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    assert simulate(trace, *sweep, "--target-p99-seconds", 1, *outputs) == 0
    text, document = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())
    assert "at load 1: the smallest fleet that meets the targets is 3 ranks" in text
    assert "at load 50: none of these fleets" in text
    assert "4P+2D" in text
    assert len(document["results"]) == 10
    assert {each["load"]: each["setup"] and each["setup"]["ranks"] for each in document["smallest"]} == {1: 3, 50: None}
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_agents_give_a_curve_that_levels_off_when_the_fleet_is_full(trace, tmp_path, capsys):
    """A turn takes one rank about 0.35 s, so it cannot do 200 a minute."""
    sweep = ["--policy", "predicted_latency", "--ranks", 1, "--agents", "1,2", 12, "--think-seconds", 1, "--minutes", 3]
    outputs = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg", "--max-output-tokens", 1]
    assert simulate(trace, *sweep, *outputs, "--target-mean-seconds", 1) == 0
    text, results = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())["results"]
    turns = {each["setup"]["agents"]: each["summary"]["turns_per_minute"] for each in results}
    assert 35 < turns[1] < 50 and 1.5 * turns[1] < turns[2] < turns[12] < 200
    assert "turns/min" in text and "Turns a minute" in (tmp_path / "out.svg").read_text()
    assert "with 2 agents: the smallest fleet" in text and "with 12 agents: none of these fleets" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--agents", 0], "number of agents"),
        (["--agents", 4, "--load", 2], "leave out --load"),
        (["--agents", 4, "--minutes", 1e6], "more than a day"),
        (["--think-seconds", 3], "need --agents"),
    ],
)
def test_closed_loop_flags_that_make_no_sense_are_refused(trace, capsys, flags, cause):
    assert simulate(trace, *flags) == 2
    assert cause in capsys.readouterr().err


def test_the_engines_batching_flags_change_who_waits(tmp_path, capsys):
    """A prompt of 40 blocks, and just behind it two of one block with long replies."""
    blocks = [list(range(40)), [50], [60]]
    rows = [
        {"timestamp": number, "input_length": 512 * len(ids), "output_length": 200, "hash_ids": ids}
        for number, ids in enumerate(blocks)
    ]
    (tmp_path / "trace.jsonl").write_text(json.dumps(rows))

    def median(*flags):
        assert simulate(tmp_path / "trace.jsonl", "--policy", "round_robin", "--ranks", 1, "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)["results"][0]["summary"]["median_seconds"]

    assert 2 * median("--long-prefill-token-threshold", 512) < median() < median("--max-sequences", 1) / 2


def test_targets_that_no_fleet_meets_give_exit_code_1(trace):
    assert simulate(trace, "--policy", "round_robin", "--target-mean-seconds", 0.001) == 1


def test_exported_speeds_set_the_prefill_time_and_the_fleet(trace, tmp_path, capsys):
    rank = {"instance": "a", "dp_rank": 0, "a": 0.125, "b": 0, "c": 0}
    (tmp_path / "speeds").write_text(json.dumps({"version": 1, "ranks": [rank] * 3}), encoding="utf-16")
    assert simulate(trace, "--speeds", tmp_path / "speeds", "--max-output-tokens", 1, "--json") == 0
    result = json.loads(capsys.readouterr().out)["results"][0]
    assert (result["setup"]["ranks"], result["summary"]["mean_seconds"]) == (3, pytest.approx(0.13, abs=0.005))


def test_format_1_of_exported_speeds_is_still_read():
    speeds = read_speeds(Path(__file__).with_name("format-1.speeds.json"))
    assert speeds == [Speed(0.02, 1e-4, 7.8e-10), Speed(0.04, 2e-4, 0.0)]


def test_a_reply_longer_than_the_cache_is_cut_short(tmp_path):
    row = {"timestamp": 0, "input_length": 10, "output_length": 10**15, "hash_ids": [1]}
    (path := tmp_path / "trace.jsonl").write_text(json.dumps(row))
    assert simulate(path, "--cache-tokens", 1024, "--policy", "round_robin") == 0


def test_prompts_larger_than_the_cache_are_counted_not_hidden(trace, capsys):
    assert simulate(trace, "--cache-tokens", "10k", "--policy", "load_balance", "--json") == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["summary"]["unserved"] == 12


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--ranks", "0"], "number of ranks"),
        (["--load", "1,5"], "such as 1.5"),
        (["--prefill-tokens-per-second", "1e-200"], "from 1e-9 to 1e9"),
        (["--policy", "best"], "predicted_latency"),
        (["--pd-ratio", "3"], "such as 3:1"),
        (["--pd-ratio", "1:1", "--ranks", "1"], "at least 2 ranks"),
        (["--cache-tokens", "100"], "raise --cache-tokens"),
        (["--cache-tokens", "9000M", "--ranks", "64"], "lower --ranks or --cache-tokens"),
        (["--speeds", "TRACE"], "GET /speeds"),
        (["--json", "TRACE"], "overwrite an input"),
        (["--plot", "absent/plot.png"], "folder that exists"),
        (["--plot", "plot.txt"], "must end in"),
        (["--trace-block-tokens", "16"], "trace.jsonl:1"),
    ],
)
def test_bad_input_is_named_before_any_work(trace, capsys, words, cause):
    assert simulate(trace, *(trace if word == "TRACE" else word for word in words)) == 2
    assert cause in capsys.readouterr().err
