"""What would only wait inside an engine for a reply to end waits in the queue."""

import math

import pytest

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import EngineLoad
from coordinator.core.placement import Outcome, Placement
from coordinator.scheduler.load.limits import SequenceLimit
from tests.scheduler.rig import Rig, demand, fresh, instance
from tests.scheduler.teams import Teams, unseen
from tests.scheduler.test_fleets import ranks

RANK = ("a", 0)


def decoding(rig, count, rank=RANK, **fields):
    for number in range(count):
        rig.scheduler.announce((rank, number), demand(fresh(1), **fields), Placement(rank, "cold"), True, rig.now)
    return rig


def report(rig, running, waiting, usage=0.1, after_seconds=2):
    rig.now += after_seconds
    rig.scheduler.report_load([EngineLoad(*RANK, running, waiting, usage)], rig.now)


def finish(rig, key, output_tokens=500):
    rig.scheduler.release(key, Outcome(True, None, output_tokens), rig.now)


@pytest.mark.parametrize("streamed", [True, False])
def test_an_urgent_request_takes_the_next_place_even_before_any_speed_is_known(streamed):
    rig = Rig(instance("a", max_running=4))
    answers = [rig.place(demand([], streamed=streamed, priority=1), key) for key in range(12)]
    assert [answer is not None for answer in answers] == [True] * 4 + [False] * 8
    assert rig.place(demand([], streamed=streamed), "urgent") is None
    rig.now += 10
    assert rig.poll() == {}
    load = rig.load(RANK)
    assert (load.queued, load.max_running, load.backlog_seconds) == (9, 4, pytest.approx(9 * 10 / 4))
    finish(rig, 0)
    assert list(rig.poll()) == ["urgent"]


def test_requests_are_sent_ahead_only_while_replies_are_short():
    rig = Rig(instance("a", max_running=8))

    def burst():
        return sum(rig.place(demand([]), key) is not None for key in range(20))

    for _ in range(5):
        sent = burst()
        rig.now += 0.1
        for key in reversed(range(20)):
            finish(rig, key, output_tokens=5)
    assert 10 <= sent <= 16
    rig.now += 1
    assert burst() == 8


def test_a_batch_takes_a_place_for_each_prompt_that_has_not_ended():
    rig = decoding(Rig(instance("a", max_running=4)), 1, sequences=4)
    assert [rig.place(demand([]), key) for key in range(3)] == [None] * 3
    report(rig, 2, 0)
    assert list(rig.poll()) == [0, 1]


@pytest.mark.parametrize(
    ("fleet", "policy", "route"),
    [
        (instance("a", max_running=1), "round_robin", "completions"),
        (instance("a", max_running=1), "predicted_latency", "other"),
        (instance("a", 2, max_running=1, version="0.10.0"), "predicted_latency", "completions"),
    ],
    ids=["a policy with no queue", "no generation", "ranks that cannot be pinned"],
)
def test_what_was_never_queued_is_not_held(fleet, policy, route):
    rig = Rig(fleet, policy=policy)
    assert all(rig.place(demand([], route=route)) for _ in range(5))


def test_a_waiter_goes_where_room_comes_unless_its_cache_is_worth_the_wait():
    rig, history = Rig(instance("a", 2, max_running=2)), fresh(500)
    decoding(decoding(rig, 2), 2, ("a", 1)).store(RANK, history)
    rig.now += 10
    assert rig.place(demand(history + fresh(1)), "warm") is rig.place(demand(fresh(20)), "cold") is None
    for number in range(2):
        finish(rig, (("a", 1), number))
    assert {key: answer.rank for key, answer in rig.poll().items()} == {"cold": ("a", 1)}


def test_a_waiter_leaves_a_rank_whose_replies_never_end():
    rig, history = decoding(Rig(instance("a", 2, max_running=2)), 2), fresh(50)
    rig.store(RANK, history)
    assert rig.place(demand(history + fresh(1)), "key") is None
    while not (answers := rig.poll()):
        rig.now = rig.scheduler.next_poll()
    assert answers["key"].rank == ("a", 1)
    assert answers["key"].queued_seconds < 30


def test_full_decode_ranks_hold_requests_before_their_prefill():
    rig = Rig(instance("p", 2, role="prefill"), instance("d", 2, role="decode", max_running=1))
    placed = [rig.place(demand([]), key) for key in range(2)]
    assert rig.place(demand([], priority=1), "later") is rig.place(demand([]), "urgent") is None
    rig.now += 10
    finish(rig, 1)
    assert {key: answer.decode_rank for key, answer in rig.poll().items()} == {"urgent": placed[1].decode_rank}


def test_a_limit_is_learnt_and_lapses_with_its_reports_or_its_engine():
    rig = decoding(Rig(instance("a")), 10)
    for _ in range(2):
        assert rig.load(RANK).max_running is None
        report(rig, 8, 2)
    assert rig.load(RANK).max_running == 8
    rig.now += 60
    assert rig.load(RANK).max_running is None
    report(rig, 8, 2)
    assert rig.load(RANK).max_running == 8
    rig.set_fleet(instance("a", started=1.0))
    assert rig.load(RANK).max_running is None


def test_waiting_for_a_prefill_or_behind_other_traffic_teaches_no_limit():
    rig = decoding(Rig(instance("a")).learn(), 8)
    for _ in range(5):
        report(rig, 8, 30)
    for key in range(2):
        rig.scheduler.announce(key, demand(fresh(1000)), Placement(RANK, "cold"), False, rig.now)
    for running in (8, 9):
        for number in range(5):
            report(rig, running, 1, usage=number / 100)
    assert rig.load(RANK).max_running is None


@pytest.mark.parametrize("real", [3, 40, 256])
def test_a_limit_that_is_too_low_recovers_and_one_that_is_right_is_seldom_exceeded(real):
    limit = SequenceLimit()
    for _ in range(2):
        limit.take_report(2, 2, 3)
    assert limit.sequences == 2
    sent = []
    for _ in range(200):
        sent.append(limit.sequences + limit.probe)
        limit.take_report(min(sent[-1], real), 2 if sent[-1] > real else 0, sent[-1])
    assert min(sent[12:]) == limit.sequences == real
    assert max(sent[16:]) == real + 1
    assert sent[100:].count(real + 1) < 10


def test_a_limit_that_is_too_high_falls():
    limit = SequenceLimit()
    for running in [16] * 2 + [8] * 40:
        limit.take_report(running, 2, 16)
    assert limit.sequences == 8


def flood(requests, policy="predicted_latency", **engine):
    fleet = Teams(ranks(2, **engine), scheduling=Scheduling(policy=policy))
    return fleet.add("", 80, requests).play(20, 40)


@pytest.mark.parametrize(
    ("requests", "engine"),
    [
        (unseen(1, 100, 300), {"max_sequences": 8}),
        (unseen(1, 10, 30), {"max_sequences": 4}),
        (unseen(3, 100, 300), {"cache_blocks": 32}),
    ],
    ids=["long replies", "short replies", "little memory"],
)
def test_simulated_engines_stay_as_busy_while_the_waiting_moves_to_the_queue(requests, engine):
    held, direct = flood(requests, **engine), flood(requests, "round_robin", **engine)
    assert len(held.served()) > 0.96 * len(direct.served())
    assert held.scheduler.queue_length > 50
    for rank, simulated in held.engines.items():
        assert len(simulated.batches.waiting) <= 2
        assert math.isclose(
            held.scheduler.rank_load(rank, held.clock.now).max_running, engine.get("max_sequences", 8), abs_tol=1
        )
