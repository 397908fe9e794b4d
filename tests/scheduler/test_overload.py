import pytest

from coordinator.config.schema import Scheduling
from coordinator.core.placement import Placement
from coordinator.simulate.agents import ClosedLoop
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.trace import TraceRequest
from tests.scheduler import test_fleets as fleets
from tests.scheduler.rig import demand, fresh
from tests.scheduler.test_queue import busy, drain

RANK = ("a", 0)


def agents(count, system_blocks):
    """Two ranks that hold about eight conversations of twelve turns."""
    system, turns = fresh(system_blocks), []
    for opening in (30, 40, 50):
        history = system + fresh(opening)
        for _ in range(12):
            history = history + fresh(1)
            turns.append(TraceRequest(len(turns), len(history) * fleets.BLOCK + 1, 1, history + fresh(1)))
    fleet = fleets.ranks(2, cache_blocks=200 + system_blocks)
    simulation = Simulation(Scenario(fleet, fleets.BLOCK, Scheduling(max_queue_seconds=1000)))
    summary = simulation.run_agents(turns, ClosedLoop(count, 60, 100, 170, think_seconds=1))
    return summary, simulation.state.working_sets(simulation.clock.now)[0]


@pytest.mark.parametrize("system_blocks", [0, 150], ids=["private prompts", "mostly one system prompt"])
def test_throughput_does_not_collapse_when_the_conversations_outgrow_the_cache(system_blocks):
    (fitting, small), (crowded, large) = agents(6, system_blocks), agents(50, system_blocks)
    # Served in turn, every request would be cold: about 0.2 of the turns, after a median wait of 40 s.
    assert crowded.turns_per_minute > 0.6 * fitting.turns_per_minute
    assert crowded.median_seconds < 5
    assert crowded.worst_seconds < 120
    assert (small.deferred, small.waiting_tokens) == (0, 0)
    assert large.deferred > 20
    assert large.held_tokens + large.waiting_tokens > 2 * large.capacity_tokens


def overloaded(cold=20, **settings):
    """One busy rank, and cold prompts of a second each, of which the later ones are deferred."""
    rig = busy(**settings)
    assert all(rig.place(demand(fresh(100)), key) is None for key in range(cold))
    assert rig.scheduler.deferred("m", rig.now)[0]
    return rig


def test_a_warm_turn_goes_before_deferred_prompts_that_are_shorter():
    rig, history = overloaded(), fresh(500)
    rig.store(RANK, history)
    rig.place(demand(history + fresh(200)), "warm")
    order = drain(rig)
    assert order.index("warm") < order.index(15) < order.index(19)


def test_endless_warm_turns_do_not_starve_the_deferred():
    rig, history, running, served = overloaded(max_queue_seconds=1000), fresh(500), [RANK], set()
    rig.store(RANK, history)
    for turn in range(300):
        for each in range(2 if turn < 3 else 1):
            rig.place(demand(history + fresh(15), max_output_tokens=turn), ("warm", turn, each))
        rig.now += 0.2
        for key in running:
            rig.release(key)
        running = [key for key, answer in rig.poll().items() if isinstance(answer, Placement)]
        served.update(running)
    assert set(range(13)) <= served


def test_whoever_cannot_start_in_time_is_told_at_once_and_keeps_a_place():
    rig, prompts = overloaded(max_queue_seconds=30), [demand(fresh(100)) for _ in range(40)]
    answers = [rig.place(prompt, ("late", at)) for at, prompt in enumerate(prompts)]
    refused = [at for at, answer in enumerate(answers) if answer]
    assert 5 < refused[0] < 15
    assert {answers[at].cause for at in refused} == {"queue_timeout"}
    assert answers[refused[0]].retry_after_seconds + 20 < answers[refused[-1]].retry_after_seconds <= 60
    order = [RANK]
    for key in order:
        rig.now += 1
        rig.first_token(key)
        if len(order) == 25:
            assert rig.place(demand(fresh(100)), "new") is None
            assert rig.place(prompts[refused[0]], "retry") is None
        order += [key for key, answer in rig.poll().items() if isinstance(answer, Placement)]
    assert order.index("retry") < order.index("new")


def test_a_burst_with_one_new_prefix_is_not_taken_for_a_long_backlog():
    rig, prefix = busy(max_queue_seconds=30), fresh(500)
    assert not any(rig.place(demand(prefix + fresh(1))) for _ in range(100))


def test_a_full_queue_makes_room_for_a_warm_turn():
    rig, history = overloaded(max_queue_length=20), fresh(500)
    rig.store(RANK, history)
    assert rig.place(demand(history + fresh(20))) is None
    assert [(key, answer.cause) for key, answer in rig.poll().items()] == [(19, "queue_full")]
