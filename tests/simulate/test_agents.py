from coordinator.config.schema import Scheduling
from coordinator.simulate.agents import Agents, ClosedLoop, conversations
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import Answer
from coordinator.simulate.trace import TraceRequest
from engine_adapters.npu_worker.core.cost import CostModel


def chat(first_block, turns=3, system=()):
    prompts = [[*system, *range(first_block, first_block + 2 + turn)] for turn in range(turns)]
    return [TraceRequest(0.0, 512 * len(blocks) - 1, 101, blocks) for blocks in prompts]


def loop(agents, **fields):
    return ClosedLoop(agents, **{"start_seconds": 0, "count_from_seconds": 0, "think_seconds": 0} | fields)


def play(agents, agent, turns):
    for _ in range(turns):
        yield agents.turn(agent, 0.0).blocks
        agents.first_token(agent, 0.0)
        agents.finished(agent, Answer(1, 0, 0.0), 0.0)


def test_a_system_prompt_that_all_share_does_not_join_their_conversations():
    first, second = chat(10, system=[1, 2]), chat(20, system=[1, 2])
    assert conversations([first[0], second[0], *first[1:], *second[1:]]) == (2, [first, second])
    assert conversations(first) == (0, [first])


def test_turns_extend_each_other_and_playings_share_only_the_system_prompt():
    agents = Agents(chat(10, system=[1]) + chat(20, system=[1]), loop(3))
    turns = [blocks for agent in range(3) for blocks in play(agents, agent, 6)]
    playings = [turns[start : start + 3] for start in range(0, 18, 3)]
    assert all(last[:3] == first and last[:4] == second and first[0] == 1 for first, second, last in playings)
    own = [block for playing in playings for block in playing[-1][1:]]
    assert len(own) == len(set(own))


def test_an_agents_work_does_not_depend_on_how_the_others_fare():
    requests = [turn for number in range(1, 9) for turn in chat(10 * number, turns=number)]
    alone, crowded = Agents(requests, loop(2)), Agents(requests, loop(2))
    list(play(crowded, 1, 7))
    assert list(play(alone, 0, 30)) == list(play(crowded, 0, 30))


def test_waits_count_from_the_first_try_and_until_the_end():
    agents = Agents(chat(10), loop(2, end_seconds=120, max_output_tokens=1))
    first_try = agents.turn(0, 5.0)
    assert agents.refused(0, 6.0) == 16.0
    assert agents.turn(0, 16.0) == first_try and first_try.output_tokens == 1
    agents.first_token(0, 20.0)
    assert agents.finished(0, Answer(1023, 0, 15.0), 20.0) == 20.0 + 100 * 0.02
    assert agents.summary().worst_seconds == 15.0
    agents.turn(1, 30.0)
    summary = agents.summary()
    assert (summary.worst_seconds, summary.still_waiting, summary.refusals) == (90.0, 1, 1)
    assert (summary.turns_per_minute, summary.median_seconds) == (0.5, 15.0)


def test_one_simulated_agent_goes_at_the_pace_of_its_replies():
    """Each turn takes 1 s to its first token and 100 steps of 20 ms."""
    rank = RankSpec(CostModel(1.0, 0, 0, 0.02), 100)
    simulation = Simulation(Scenario([rank], 512, round_trip_seconds=0))
    summary = simulation.run_agents(chat(10), loop(1, count_from_seconds=1, end_seconds=91))
    assert (summary.turns_per_minute, round(summary.median_seconds, 3)) == (20, 1.0)
    assert summary.cached_share == 512 * 3 / (512 * 9 - 3)


def test_simulated_agents_try_again_after_a_refusal():
    rank = RankSpec(CostModel(2.0, 0, 0, 0), 100, serial_prefill=True)
    simulation = Simulation(Scenario([rank], 512, Scheduling(max_queue_length=1)))
    summary = simulation.run_agents(chat(10), loop(8, end_seconds=300, think_seconds=5, max_output_tokens=1))
    assert summary.refusals > 8
    assert summary.p99_seconds > 10
