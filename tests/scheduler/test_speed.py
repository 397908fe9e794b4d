import random

import pytest

from tests.scheduler.rig import Rig, demand, fresh, instance


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_the_curve_is_learnt_at_any_speed(scale):
    draw, rig = random.Random(1), Rig(instance("a"))
    a, b, c = 0.05 * scale, 2e-5 * scale, 1e-9 * scale
    assert rig.load(("a", 0)).speed is None
    for _ in range(200):
        blocks = fresh(int(2 ** draw.uniform(0, 9)))
        rig.serve(blocks, lambda _, new: (a + b * new + c * new * new) * draw.uniform(0.9, 1.1))
    assert rig.load(("a", 0)).speed == pytest.approx((a, b, c), rel=0.15)


def test_a_slow_rank_is_found_out_and_idle_traffic_then_avoids_it():
    draw, rig = random.Random(1), Rig(instance("a", 3))

    def seconds(placement, new_tokens):
        return (0.02 + 1e-4 * new_tokens) * (3 if placement.rank[1] == 1 else 1)

    ranks = [rig.serve(fresh(draw.randint(1, 50)), seconds).rank[1] for _ in range(100)]
    assert rig.load(("a", 1)).speed[1] > 1.5 * rig.load(("a", 0)).speed[1]
    assert set(ranks[-30:]) == {0, 2}


def test_cache_keeps_its_worth_on_an_engine_that_takes_no_time_for_tokens():
    draw, rig = random.Random(1), Rig(instance("a", 2))
    for _ in range(100):
        rig.serve(fresh(draw.randint(1, 50)), lambda *_: draw.uniform(0.001, 0.005))
    prefix = fresh(10)
    home = rig.serve(prefix, lambda *_: 0.003).rank
    assert {rig.place(demand(prefix + fresh(1))).rank for _ in range(10)} == {home}


def test_the_length_of_a_whole_reply_is_not_taken_for_prefill():
    rig = Rig(instance("a")).learn()
    before = rig.load(("a", 0)).speed
    for _ in range(20):
        rig.place(demand(fresh(5), streamed=False), "key")
        rig.now += 30
        rig.release("key")
    assert rig.load(("a", 0)).speed == before
