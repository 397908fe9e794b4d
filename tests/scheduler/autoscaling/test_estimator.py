import math
import random
from itertools import pairwise

import pytest

from coordinator.config.schema import Autoscaling
from coordinator.core.demand import CacheStep, PrefillWork, PromptDemand
from coordinator.core.fleet import Instance, Rank
from coordinator.core.placement import RankLoad
from coordinator.scheduler.autoscaling.estimator import UPDATE_SECONDS, Estimator
from coordinator.scheduler.autoscaling.sizing import InstanceGroup, instances_for_prompts, instances_for_sequences

MILLION = 1_000_000
SETTINGS = Autoscaling()


def prompts(busy_ranks, seconds_each=0.1, working_set=()):
    return PromptDemand("m", busy_ranks / seconds_each, PrefillWork(busy_ranks, busy_ranks * seconds_each), working_set)


def fleet(count, role="mixed", **fields):
    return [
        Instance(id=f"{role}{n}", url="", model="m", ranks=(Rank(0, 0),), block_size=16, role=role, **fields)
        for n in range(count)
    ]


class Run:
    def __init__(self, settings=SETTINGS):
        self.estimator, self.settings, self.now = Estimator(), {"m": settings}, 0.0

    def go(self, minutes, instances, demand=None, loads=None, role="mixed"):
        numbers = []
        for _ in range(round(60 * minutes / UPDATE_SECONDS)):
            self.now += UPDATE_SECONDS
            self.estimator.update(self.settings, instances, loads or {}, [demand] if demand else [], self.now)
            numbers.append(self.estimator.desired()["m", role])
        return numbers


def test_the_fleet_that_it_asks_for_keeps_the_tail_of_simulated_queues_near_the_target():
    """Each rank is a queue of its own, with random arrivals and exponential prefills."""
    draw, busy_ranks, seconds_each, target_seconds = random.Random(0), 20.0, 1.0, 3.0

    def late_share(ranks):
        wait, late = 0.0, 0
        for _ in range(20_000):
            wait = max(wait + draw.expovariate(1 / seconds_each) - draw.expovariate(busy_ranks / ranks), 0.0)
            late += wait > target_seconds
        return late / 20_000

    demand = PromptDemand("m", busy_ranks, PrefillWork(busy_ranks, 2 * busy_ranks * seconds_each**2))
    ranks = instances_for_prompts(InstanceGroup(), demand, target_seconds)
    assert late_share(1.5 * ranks) < 0.05 < late_share(0.8 * ranks)
    assert late_share(ranks) < 0.13


def test_a_working_set_asks_for_cache_only_where_losing_it_costs():
    def needed(recompute_ranks, ranks=1.0):
        steps = tuple(CacheStep(MILLION, PrefillWork(recompute_ranks / 8, recompute_ranks)) for _ in range(8))
        return instances_for_prompts(
            InstanceGroup(ranks, capacity_tokens=MILLION), prompts(0.5, working_set=steps), 5.0
        )

    assert (needed(0.01), needed(1000), needed(1000, ranks=4)) == (1, 10, 3)
    assert 1 < needed(5) < 10


def test_sequences_ask_for_slots_or_memory_and_a_long_queue_at_most_doubles_them():
    def needed(**load):
        instances = fleet(2)
        return instances_for_sequences(
            InstanceGroup.of(instances, {(each.id, 0): RankLoad(**load) for each in instances})
        )

    assert needed(in_flight=30) == 0, "no limit is known"
    assert needed(in_flight=30, max_running=32) == needed(in_flight=1, kv_usage=0.9) == 3
    assert needed(in_flight=30, queued=5000, max_running=32) == 5


def test_it_rises_at_once_and_falls_late_in_small_steps():
    run, instances = Run(), fleet(2)
    assert run.go(10, instances, prompts(1.0))[-1] == 2
    assert run.go(1, instances, prompts(15.9))[0] == 20
    falling = run.go(40, instances, prompts(1.0))
    assert falling[:19] == [20] * 19 and falling[-1] == 2
    assert all(0 <= earlier - later <= max(earlier // 10, 1) for earlier, later in pairwise(falling))


@pytest.mark.parametrize("seed", range(10))
def test_a_demand_that_wavers_about_a_boundary_never_lowers_it(seed):
    draw, run = random.Random(seed), Run()
    numbers = [run.go(draw.uniform(1, 15), fleet(1), prompts(4.0 * draw.uniform(0.95, 1.05)))[-1] for _ in range(20)]
    assert numbers == sorted(numbers) and numbers[-1] == 6


def test_a_new_estimator_keeps_the_fleet_that_it_finds_without_those_that_are_leaving():
    instances = [*fleet(6), *fleet(1, state="draining"), *fleet(1, drain_ends=math.inf)]
    numbers = Run().go(20, instances)
    assert numbers[:24] == [6] * 24 and numbers[-1] == 1


def test_only_a_model_that_may_wait_goes_to_zero_and_a_request_brings_it_back():
    run = Run(Autoscaling(wait_seconds=60))
    assert run.go(20, fleet(1), prompts(0.001))[-1] == 1
    assert run.go(20, fleet(1))[-1] == run.go(1, [])[-1] == 0
    run.estimator.asked_for("m", run.now)
    assert run.estimator.desired() == {("m", "mixed"): 1}
    assert run.go(4, [])[-1] == 1


def test_requests_that_cannot_be_placed_keep_the_number_where_it_was():
    run = Run()
    assert run.go(10, fleet(1), prompts(3.9))[-1] == 5
    for _ in range(30):
        run.estimator.asked_for("m", run.now)
        assert run.go(1, fleet(5, state="down"))[-1] == 5


def test_prefill_is_sized_by_prompts_and_decode_by_sequences():
    run, instances = Run(), [*fleet(1, "prefill"), *fleet(1, "decode")]
    run.go(1, instances, prompts(2.3), {("decode0", 0): RankLoad(in_flight=30, max_running=8)}, "decode")
    assert run.estimator.desired() == {("m", "prefill"): 3, ("m", "decode"): 5}


def test_mixed_instances_are_sized_for_the_prompts_once_the_pairs_have_gone():
    run, mixed, demand = Run(), fleet(1), prompts(4.0)
    assert run.go(1, [*mixed, *fleet(1, "prefill"), *fleet(1, "decode")], demand)[-1] == 1
    assert run.go(1, mixed, demand)[-1] == Run().go(1, mixed, demand)[-1] > 4
