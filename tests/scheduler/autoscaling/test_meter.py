import random
from array import array

import pytest

from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.scheduler.autoscaling import meter
from coordinator.scheduler.autoscaling.meter import INTERVAL_SECONDS, SAMPLE_TOKENS, DemandMeter
from coordinator.scheduler.load.speed import PrefillModel

SPEED = PrefillModel()
SPEED.trusted, SPEED.a, SPEED.own_a, SPEED.b, SPEED.c = True, 0.0, 0.0, 1 / SAMPLE_TOKENS, 0.0
"""A second for each block of `request`."""


def request(blocks, salt=None, block_size=SAMPLE_TOKENS):
    tokens = len(blocks) * block_size
    return PlacementRequest("m", tokens, (PromptKeys("", block_size, tokens, array("Q", blocks).tobytes()),), salt=salt)


@pytest.mark.parametrize("seed", range(5))
def test_work_and_working_set_are_those_of_a_naive_record_of_prefixes(seed):
    draw, measured, last_used = random.Random(seed), DemandMeter(), {}
    conversations = [[7, 8] for _ in range(6)]
    intervals, new_blocks, reused = 6, 0, [0] * 6
    for interval in range(intervals):
        for step in range(draw.randint(1, 8)):
            blocks, salt = draw.choice(conversations), draw.choice([None, None, "tenant"])
            blocks += [draw.getrandbits(64) for _ in range(draw.randint(0, 3))]
            measured.arrived(request(blocks, salt), 0, SPEED, interval * INTERVAL_SECONDS + step)
            for prefix in ((salt, *blocks[: end + 1]) for end in range(len(blocks))):
                if prefix in last_used:
                    reused[interval - last_used[prefix]] += 1
                else:
                    new_blocks += 1
                last_used[prefix] = interval
    (demand,) = measured.demands(span := intervals * INTERVAL_SECONDS)
    ages = [intervals - 1 - interval for interval in last_used.values()]
    assert demand.work.seconds * span == pytest.approx(new_blocks)
    assert [step.tokens for step in demand.working_set] == [SAMPLE_TOKENS * ages.count(age) for age in range(intervals)]
    assert [step.if_evicted.seconds * span for step in demand.working_set] == pytest.approx(reused)


def test_a_real_miss_adds_no_work_and_a_real_hit_on_an_unknown_prompt_saves_it():
    def work(*cached_tokens):
        measured = DemandMeter()
        for cached in cached_tokens:
            measured.arrived(request(range(640), block_size=16), cached, SPEED, 0.0)
        return measured.demands(INTERVAL_SECONDS)[0].work.seconds * INTERVAL_SECONDS

    assert work(0, 0) == work(0, 10 * SAMPLE_TOKENS) == pytest.approx(10)
    assert work(9 * SAMPLE_TOKENS) == pytest.approx(1)


def test_it_forgets_when_idle_and_keeps_a_bounded_sample(monkeypatch):
    monkeypatch.setattr(meter, "MAX_SAMPLES", 100)
    measured = DemandMeter()
    for number in range(200):
        measured.arrived(request(range(10 * number, 10 * number + 10)), 0, SPEED, float(number))
        assert sum(step.tokens for step in measured.demands(number)[0].working_set) <= 100 * SAMPLE_TOKENS
    (idle,) = measured.demands(1e9)
    assert idle.requests_per_second == idle.work.seconds == sum(step.tokens for step in idle.working_set) == 0
