"""The default policy on whole fleets, in virtual time."""

import random
from collections import Counter

import pytest

from coordinator.config.schema import Scheduling
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import pooled_share, summarise
from coordinator.simulate.trace import TraceRequest
from engine_adapters.npu_worker.core.cost import CostModel
from tests.scheduler.rig import fresh

BLOCK = 512


class StepCost(CostModel, frozen=True):
    """The fixed time is paid once a step, so an engine that is fed one prompt at a time is slow."""

    def batch_seconds(self, batch, block_size):
        return 0.03 + 1e-4 * sum(chunk.end - chunk.start for chunk in batch.prefills)


def ranks(count, slowdown=1.0, **fields):
    cost = CostModel(0.02 * slowdown, 1e-4 * slowdown, 0, 0.02 * slowdown)
    return [RankSpec(**{"cost": cost, "cache_blocks": 600, **fields})] * count


def poisson(rate, count, blocks_of, output_tokens=1, seed=0):
    draw, now, requests = random.Random(seed), 0.0, []
    for _ in range(count):
        now += draw.expovariate(rate)
        blocks = blocks_of(draw)
        requests.append(TraceRequest(now, len(blocks) * BLOCK - 1, output_tokens, blocks))
    return requests


def chats(rate, count=800, **fields):
    """Thirty conversations at a time, of six turns each, with heavy-tailed openings."""
    histories = [([], 0)] * 30

    def next_turn(draw):
        chat = draw.randrange(len(histories))
        history, turns = histories[chat]
        history = history + fresh(draw.randint(1, 3)) if turns % 6 else fresh(int(2 ** draw.uniform(2, 7)))
        histories[chat] = history, turns + 1
        return history + fresh(1)

    return poisson(rate, count, next_turn, **fields)


def run(fleet, requests, policy="predicted_latency", **fields):
    scenario = Scenario(fleet, BLOCK, Scheduling(policy=policy), **fields)
    summary = summarise(Simulation(scenario).run(requests), len(requests))
    assert not summary.unserved
    return summary


@pytest.mark.parametrize(
    ("fleet", "rate", "output_tokens", "streamed"),
    [
        (ranks(4), 6.5, 1, True),
        (ranks(4), 6, 20, False),
        (ranks(4, role="prefill") + ranks(2, role="decode"), 6.5, 5, True),
        (ranks(2) + ranks(2, slowdown=2), 4.5, 1, True),
    ],
    ids=["plain", "not streamed", "prefill and decode", "half slow"],
)
def test_it_answers_sooner_than_fixed_weights_and_caches_like_one_pool(fleet, rate, output_tokens, streamed):
    requests = chats(rate, output_tokens=output_tokens)
    ours, motor = (run(fleet, requests, each, streamed=streamed) for each in ("predicted_latency", "kv_cache_affinity"))
    assert ours.mean_seconds < 0.8 * motor.mean_seconds
    assert ours.cached_share > 0.95 * pooled_share(requests, 4 * 600, BLOCK)


def test_no_constant_assumes_a_speed():
    requests = chats(6.5)
    usual = run(ranks(4), requests, round_trip_seconds=0.004)
    # On a still faster engine, the floors that save the coordinator's own CPU set the size of a slice.
    for slowdown in (0.1, 30):
        stretched = [each._replace(arrival_seconds=each.arrival_seconds * slowdown) for each in requests]
        scenario = Scenario(ranks(4, slowdown), BLOCK, Scheduling(max_queue_seconds=1e9), 0.004 * slowdown)
        summary = summarise(Simulation(scenario).run(stretched), len(requests))
        assert summary.mean_seconds / slowdown == pytest.approx(usual.mean_seconds, rel=0.1)


@pytest.mark.parametrize("tokens", [(10, 50), (100, 500), (500, 4000)])
@pytest.mark.parametrize("share", [0.3, 0.8, 3], ids=["light", "loaded", "overloaded"])
def test_the_queue_does_not_starve_an_engine_that_batches(tokens, share):
    draw = random.Random(0)
    rate = share * 2 / (1e-4 * sum(tokens) / 2)
    sizes = [draw.randint(*tokens) for _ in range(1000)]
    requests = [
        each._replace(prompt_tokens=size, blocks=fresh(size // BLOCK + 1))
        for each, size in zip(poisson(rate, len(sizes), lambda _: [0]), sizes, strict=True)
    ]
    finished, mean = {}, {}
    for policy in ("predicted_latency", "load_balance"):
        simulation = Simulation(Scenario(ranks(2, cost=StepCost()), BLOCK, Scheduling(policy=policy)))
        mean[policy] = summarise(simulation.run(requests), len(requests)).mean_seconds
        finished[policy] = max(job.first_token_at for job in simulation.jobs)
    assert finished["predicted_latency"] < 1.05 * finished["load_balance"]
    assert mean["predicted_latency"] < 1.05 * mean["load_balance"]


def test_a_hot_prefix_spreads_when_that_pays_and_only_then():
    def ranks_used(rate):
        prefix = fresh(60)
        simulation = Simulation(Scenario(ranks(8), BLOCK))
        answers = simulation.run(poisson(rate, 600, lambda _: prefix + fresh(2)))
        settled = summarise(answers[300:], 300)
        # One more copy in this half doubles the mean. With no copy at all, waits are tens of seconds.
        assert settled.median_seconds < 0.15
        assert settled.mean_seconds < 0.4
        return len({job.placement.rank for job in simulation.jobs})

    assert ranks_used(0.5) == 1
    assert ranks_used(20) >= 3


def test_a_new_rank_is_warmed_without_being_flooded():
    requests = chats(6.5)
    joined = requests[400].arrival_seconds
    simulation = Simulation(Scenario(ranks(4), BLOCK))
    simulation.clock.at(joined, simulation.add_ranks, ranks(1))
    simulation.run(requests)
    later = simulation.jobs[400:]
    assert 0.1 < Counter(job.placement.rank[0] for job in later)["mixed-4"] / len(later) < 0.35
    waits = [job.first_token_at - job.request.arrival_seconds for job in later if job.placement.rank[0] == "mixed-4"]
    assert max(waits[:30]) < max(job.first_token_at - job.request.arrival_seconds for job in simulation.jobs[:400])


@pytest.mark.parametrize("rate", [200, 800])
@pytest.mark.parametrize("token_seconds", [2e-7, 1e-6])
def test_short_prompts_are_not_held_back_where_a_decode_step_is_most_of_their_time(rate, token_seconds):
    fleet = [RankSpec(CostModel(0, token_seconds, 0, 0.025), 2000)] * 4
    greeting = TraceRequest(0, 30, 2, fresh(1))
    later = poisson(rate, 400, lambda _: fresh(1), output_tokens=60)
    requests = [greeting, *(each._replace(arrival_seconds=each.arrival_seconds + 0.1) for each in later)]
    ours, blind = (
        run(fleet, requests, name, round_trip_seconds=0.002) for name in ("predicted_latency", "round_robin")
    )
    assert ours.mean_seconds < 1.1 * blind.mean_seconds
