"""What `simulate` makes of several files, of missing lengths and of other units of time."""

import json

import pytest

from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.trace import TraceError, TraceRequest, read_traces
from engine_adapters.npu_worker.core.cost import CostModel
from tests.scheduler.rig import fresh
from tests.simulate.test_command import simulate

EPOCH = 1_790_000_000


def write(path, times, **fields):
    row = {"input_length": 1025, "output_length": 3} | fields
    path.write_text("".join(json.dumps(row | {"timestamp": time, "hash_ids": [1, str(time)]}) + "\n" for time in times))
    return path


def test_files_are_merged_by_time_and_one_model_can_be_chosen(tmp_path):
    paths = [
        write(tmp_path / "a", [1000, 3000], model="big", team="search"),
        write(tmp_path / "b", [2000], model="small", team=None),
        write(tmp_path / "idle", []),
    ]
    requests, (warning,) = read_traces(paths)
    assert [(each.arrival_seconds, each.team) for each in requests] == [(0, "search"), (1, ""), (2, "search")]
    assert len({each.blocks[0] for each in requests}) == 1
    assert "'big' (2), 'small' (1)" in warning and "--model" in warning
    assert read_traces(paths, model="big") == ([requests[0], requests[2]._replace(blocks=[1, 3])], [])
    with pytest.raises(TraceError, match=r"no request is for the model 'huge'.*'big'"):
        read_traces(paths, model="huge")


def test_a_file_given_twice_and_a_key_are_named(tmp_path):
    with pytest.raises(TraceError, match="given twice"):
        read_traces([write(tmp_path / "a", [1]), tmp_path / "." / "a"])
    with pytest.raises(TraceError, match="secret, not a trace"):
        read_traces([tmp_path / "a", tmp_path / "a.key"])


@pytest.mark.parametrize(("name", "scale"), [("seconds", 1), ("microseconds", 10**6), ("nanoseconds", 10**9)])
def test_a_wall_clock_shows_its_unit(tmp_path, name, scale):
    requests, (warning,) = read_traces([write(tmp_path / "a", [(EPOCH + at) * scale for at in (0, 7)])])
    assert requests[1].arrival_seconds == pytest.approx(7, abs=0.001)
    assert f"clock in {name}" in warning


@pytest.mark.parametrize("times", [range(0, 600, 2), [at * 60 + 0.5 for at in range(20)]])
def test_seconds_from_zero_are_named_as_the_likely_cause(tmp_path, times):
    path = write(tmp_path / "a", times)
    assert "if they are in seconds" in read_traces([path]).warnings[0]
    requests, warnings = read_traces([path], time_unit="s")
    assert (requests[-1].arrival_seconds, warnings) == (times[-1] - times[0], [])


@pytest.mark.parametrize("times", [range(0, 60_000, 200), [0] * 50, range(EPOCH * 1000, EPOCH * 1000 + 50)])
def test_milliseconds_get_no_warning(tmp_path, times):
    assert read_traces([write(tmp_path / "a", times)]).warnings == []


def test_a_team_does_not_wait_behind_anothers_flood():
    def last_wait(team):
        lessons = [TraceRequest(10 * at, 512 * size, 1, fresh(size)) for at, size in enumerate((1, 9, 2, 30) * 5)]
        flood = [TraceRequest(500, 8192, 1, fresh(16), "batch") for _ in range(12)]
        simulation = Simulation(Scenario([RankSpec(CostModel(), 2000)], 512))
        simulation.run([*lessons, *flood, TraceRequest(501, 8192, 1, fresh(16), team)])
        return simulation.answers[32].first_token_seconds

    assert last_wait("chat") < last_wait("batch") / 2


def test_a_target_that_is_met_only_for_lack_of_lengths_comes_with_a_warning(tmp_path, capsys):
    paths = [write(tmp_path / f"{at}", range(at, 4000, 400), output_length=None) for at in (0, 200)]
    flags = ["--policy", "round_robin", "--ranks", 1, "--max-sequences", 2, "--target-p99-seconds", 1, "--json"]
    assert simulate(*paths, *flags) == 0
    output = capsys.readouterr()
    assert "20 of 20 requests have no output length" in output.err
    assert json.loads(output.out)["warnings"] == [output.err.removeprefix("warning: ").strip()]
    assert simulate(*paths, *flags, "--default-output-tokens", 50) == 1
    assert capsys.readouterr().err == ""
