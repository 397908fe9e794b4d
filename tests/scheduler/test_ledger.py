import random
from collections import Counter

import pytest
from msgspec.structs import replace

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import EngineLoad
from coordinator.core.placement import Placement, Refusal
from coordinator.scheduler.load.pending_blocks import shared_blocks
from tests.scheduler.rig import Rig, demand, fresh, instance, keys


def test_load_survives_a_failed_health_probe_and_even_removal():
    rig = Rig(instance("a"))
    for key in range(10):
        rig.place(demand(fresh(1)), key)
    for fleet in ([instance("a", state="down")], [instance("b")], [instance("b"), instance("a")]):
        rig.set_fleet(*fleet)
        assert rig.load(("a", 0)).in_flight == 10
        assert rig.load(("b", 0)).in_flight == 0
    assert rig.place(demand(fresh(1))).rank == ("b", 0)


def test_decode_is_reserved_at_choice_so_a_burst_spreads():
    rig = Rig(instance("p", role="prefill"), instance("d", 5, role="decode"))
    assert set(Counter(rig.place(demand(fresh(3))).decode_rank for _ in range(50)).values()) == {10}


def test_decode_goes_by_the_share_of_kv_memory_in_use():
    rig = Rig(
        instance("p", role="prefill"),
        instance("small", role="decode", capacity_tokens=100_000),
        instance("large", role="decode", capacity_tokens=300_000),
    )
    assert Counter(rig.place(demand(fresh(3))).decode_rank[0] for _ in range(40)) == {"small": 10, "large": 30}


def test_the_prefill_leg_is_freed_before_the_decode_leg():
    rig = Rig(instance("p", role="prefill"), instance("d", role="decode"))
    rig.place(demand(fresh(3), streamed=False), "key")
    seen = []
    for step in (rig.first_token, rig.release, rig.release):
        seen.append((rig.load(("p", 0)).in_flight, rig.load(("d", 0)).in_flight))
        step("key")
    assert seen == [(1, 1), (0, 1), (0, 0)]


def test_announcing_twice_counts_once():
    rig = Rig(instance("a"))
    for _ in range(2):
        rig.scheduler.announce("key", demand(fresh(3)), Placement(("a", 0), "cold"), False, rig.now)
    assert (rig.load(("a", 0)).in_flight, rig.load(("a", 0)).prefill_tokens) == (1, 301)


def test_without_a_first_token_prefill_ends_by_events_or_by_the_estimate():
    rig, prompt = Rig(instance("a")), fresh(10)
    rig.place(demand(prompt, streamed=False))
    rig.store(("a", 0), prompt[:5])
    assert rig.load(("a", 0)).prefill_tokens == 1001
    rig.store(("a", 0), prompt)
    assert rig.load(("a", 0)).prefill_tokens == 0
    rig.place(replace(demand(prompt, streamed=False, route="other"), keys=()))
    assert rig.load(("a", 0)).prefill_tokens == 1001
    rig.now += 10
    assert (rig.load(("a", 0)).prefill_tokens, rig.load(("a", 0)).in_flight) == (0, 2)


def test_a_rank_only_decodes_from_its_prompts_last_events_to_its_last_reply():
    rig, prompt, rank = Rig(instance("a")), fresh(3), ("a", 0)
    seen = [rig.scheduler.only_decodes(rank)]
    for step in (
        lambda: rig.place(demand(prompt), "key"),
        lambda: rig.first_token("key"),
        lambda: rig.store(rank, prompt),
        lambda: rig.release("key"),
    ):
        step()
        seen.append(rig.scheduler.only_decodes(rank))
    assert seen == [False, False, False, True, False]


def test_shared_blocks_agrees_with_counting():
    draw = random.Random(0)
    for _ in range(500):
        first, second = ([draw.choice((0, 1, 1 << 63, 1 << 7)) for _ in range(draw.randint(0, 5))] for _ in range(2))
        expected = next((n for n, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)
        expected = min(len(first), len(second)) if expected is None else expected
        assert shared_blocks(keys(first).hashes, keys(second).hashes) == expected


@pytest.mark.parametrize("seed", range(20))
def test_any_history_answers_each_request_once_and_ends_with_an_empty_ledger(seed):
    draw = random.Random(seed)
    everyone = [instance("a", 2), instance("b", 2, version="0.10.0")]
    if seed % 2:
        everyone += [instance("p", 2, role="prefill"), instance("d", 2, role="decode")]
    ranks = [(each.id, rank.dp_rank) for each in everyone for rank in each.ranks]
    rig, prefixes = Rig(*everyone[:1], max_queue_length=20, max_queue_seconds=20).learn(), [fresh(40) for _ in range(4)]
    queued, legs, ever_queued = set(), {}, 0

    def take(key, answer):
        if isinstance(answer, Placement):
            assert key not in legs
            legs[key] = [answer.rank, *([answer.decode_rank] if answer.decode_rank else [])]
        else:
            assert isinstance(answer, Refusal)

    for key in range(600):
        action = draw.choices(range(8), (40, 12, 18, 2, 8, 2, 1, 3))[0]
        some = draw.choice([*legs, *queued, -1])
        if action == 0:
            blocks = draw.choice(prefixes)[: draw.randint(0, 40)] + fresh(draw.randint(0, 60))
            answer = rig.place(demand(blocks, streamed=draw.random() < 0.7, priority=draw.randint(0, 2)), key)
            ever_queued += answer is None
            queued.add(key) if answer is None else take(key, answer)
        elif action == 1:
            rig.first_token(some)
            legs.update({some: legs[some][-1:]} if some in legs else {})
        elif action == 2:
            rig.release(some, draw.random() < 0.8)
            legs.pop(some, None)
            queued.discard(some)
        elif action == 3:
            kept = [each for each in everyone if draw.random() < 0.8]
            rig.set_fleet(*(replace(each, state=draw.choice(["serving"] * 4 + ["down"])) for each in kept))
        elif action == 4:
            rig.now += draw.expovariate(2)
        elif action == 5:
            rig.scheduler.report_load([EngineLoad(*draw.choice(ranks), draw.randrange(30), 2, 0.5)], rig.now)
        elif action == 6:
            policy = draw.choice(["predicted_latency"] * 3 + ["kv_cache_affinity"])
            rig.scheduler.configure(Scheduling(policy=policy, max_queue_length=20, max_queue_seconds=20))
        else:
            placement = Placement(draw.choice(ranks), "load")
            rig.scheduler.announce(key, demand(fresh(3)), placement, draw.random() < 0.5, rig.now)
            take(key, placement)
        for answered, answer in rig.poll().items():
            queued.remove(answered)
            take(answered, answer)
        assert rig.scheduler.queue_length == len(queued) <= 20
        assert (rig.scheduler.next_poll() is None) == (not queued)
        expected = Counter(rank for held in legs.values() for rank in held)
        assert {rank: rig.load(rank).in_flight for rank in ranks} == {rank: expected[rank] for rank in ranks}
    assert ever_queued
    for key in [*legs, *queued]:
        rig.release(key)
    rig.now += 100
    for rank in ranks:
        load = rig.load(rank)
        assert (load.in_flight, load.queued, load.prefill_tokens, load.backlog_seconds) == (0, 0, 0, 0)
    rig.set_fleet()
    selector = rig.scheduler._selector
    assert (selector.ledger.ranks, selector.ledger.reservations, len(selector._pending)) == ({}, {}, 0)
