import random
from collections import Counter

import pytest
from msgspec.structs import replace

from coordinator.config.schema import KvAffinity
from coordinator.core.fleet import EngineLoad, Rank
from coordinator.core.placement import Placement, PlacementRequest
from engine_adapters.events import DISK, HOST
from tests.scheduler.rig import BLOCK, Rig, demand, fresh, instance, keys


@pytest.mark.parametrize("ranks", [4, 200])
@pytest.mark.parametrize("seed", range(3))
def test_on_an_idle_fleet_the_longest_match_wins_whatever_was_learnt(ranks, seed):
    draw, rig = random.Random(seed), Rig(instance("a", ranks))
    for _ in range(60):
        blocks = fresh(draw.randint(1, 50))
        placement = rig.serve(blocks, lambda placement, _: draw.uniform(0.001, 0.003) * (1 + 5 * placement.rank[1]))
        rig.evict(placement.rank, blocks)
    for _ in range(20):
        prompt = fresh(500)
        held = dict(zip(draw.sample(range(ranks), 3), draw.sample(range(1, 6), 3), strict=True))
        for rank, blocks in held.items():
            rig.store(("a", rank), prompt[:blocks])
        placement = rig.explain(demand(prompt))
        assert placement.rank == ("a", max(held, key=held.get))
        assert {
            each.dp_rank: each.cached_tokens // BLOCK for each in placement.candidates if each.cached_tokens
        } == held
        assert len(placement.candidates) == ranks


@pytest.mark.parametrize("policy", ["predicted_latency", "kv_cache_affinity", "load_balance", "round_robin"])
def test_cold_prompts_rotate_on_a_noisy_idle_fleet(policy):
    draw, rig = random.Random(0), Rig(instance("a", 2), instance("b", 2), policy=policy)
    ranks = [rig.serve(fresh(3), lambda *_: draw.uniform(0.001, 0.004)).rank for _ in range(200)]
    assert ranks[:4] == [("a", 0), ("b", 0), ("a", 1), ("b", 1)]
    assert set(Counter(ranks).values()) == {50}


def test_the_last_token_is_never_cached():
    rig, prompt = Rig(instance("a")), fresh(4)
    rig.store(("a", 0), prompt)
    assert [rig.explain(demand(prompt, tail)).cached_tokens for tail in (0, 1)] == [300, 400]


def test_a_burst_with_one_new_prefix_shares_its_prefill():
    rig, prefix = Rig(instance("a", 8)), fresh(50)
    first, *others = [rig.place(demand(prefix + fresh(1))) for _ in range(20)]
    assert (first.reason, first.cached_tokens) == ("cold", 0)
    assert {(each.rank, each.reason, each.cached_tokens) for each in others} == {(first.rank, "cache_hit", 5000)}
    assert others[0].candidates[0].cached_tokens == 0


def test_blocks_in_flight_do_not_cross_adapters_or_salts():
    rig, prompt = Rig(instance("a")), fresh(5)
    variants = [{}, {"adapter": "x"}, {"salt": "x"}]
    assert [rig.place(demand(prompt, **fields)).cached_tokens for fields in variants * 2] == [0, 0, 0, 500, 500, 500]


@pytest.mark.parametrize(("succeeded", "seconds", "cached_tokens"), [(False, 0, 0), (True, 0.1, 500), (True, 5, 0)])
def test_blocks_in_flight_expire_on_failure_or_soon_after_prefill(succeeded, seconds, cached_tokens):
    rig, prompt = Rig(instance("a")), fresh(5)
    rig.place(demand(prompt), "key")
    rig.release("key", succeeded)
    rig.now += seconds
    assert rig.explain(demand(prompt)).cached_tokens == cached_tokens


def test_matches_of_different_dialects_and_block_sizes_compare_in_tokens():
    rig = Rig(instance("old", dialect="x", block_size=10), instance("new", dialect="y"), instance("other", dialect="z"))
    small, large = fresh(100), fresh(10)
    rig.store(("old", 0), small[:25], block_size=10)
    rig.store(("new", 0), large[:3])
    rig.store(("other", 0), large)
    placement = rig.explain(PlacementRequest("m", 1001, (keys(small, 1, "x", 10), keys(large, 1, "y"))))
    assert [(each.instance, each.cached_tokens) for each in placement.candidates] == [
        ("new", 300),
        ("old", 250),
        ("other", 0),
    ]


def test_an_instance_that_cannot_be_pinned_scores_as_its_best_rank_not_their_sum():
    rig, prompt = Rig(instance("folded", 4, version="0.10.0"), instance("single")), fresh(10)
    for rank in range(4):
        rig.store(("folded", rank), prompt[:4])
    rig.store(("single", 0), prompt[:6])
    assert rig.explain(demand(prompt)).rank == ("single", 0)
    rig.store(("folded", 2), prompt[:8])
    assert rig.explain(demand(prompt)).rank == ("folded", 2)


def test_a_slower_tier_beats_nothing_and_loses_to_the_device():
    rig, prompt = Rig(instance("a", 4)), fresh(10)
    for rank, tier in ((1, DISK), (2, HOST), (3, 0)):
        rig.store(("a", rank), prompt, tier)
        placement = rig.explain(demand(prompt))
        assert (placement.rank, placement.reason) == (("a", rank), "cache_hit")


def test_a_new_prefix_goes_where_the_evicted_blocks_are_oldest():
    rig, stored = Rig(instance("a", 3)), {}
    for rank in (1, 2, 0):
        stored[rank] = fresh(5)
        rig.store(("a", rank), stored[rank])
        rig.now += 100
    for rank, blocks in stored.items():
        rig.evict(("a", rank), blocks)
    assert [each.dp_rank for each in rig.explain(demand(fresh(5))).candidates] == [1, 2, 0]


def test_a_long_prefill_avoids_the_rank_with_many_decodes():
    rig = Rig(instance("a", 2))
    for number in range(6):
        rig.scheduler.announce(number, PlacementRequest("m", 10), Placement(("a", 0), "load"), True, rig.now)
    rig.scheduler.announce("busy", PlacementRequest("m", 3000), Placement(("a", 1), "load"), False, rig.now)
    assert rig.explain(demand(fresh(1))).rank == ("a", 0)
    assert rig.explain(demand(fresh(200))).rank == ("a", 1)


def test_traffic_behind_our_back_counts_until_its_reports_stop():
    rig = Rig(instance("a", 2)).learn()
    for _ in range(2):
        rig.scheduler.report_load([EngineLoad("a", 0, running=5, waiting=10)], rig.now)
    assert {rig.serve(fresh(2)).rank for _ in range(6)} == {("a", 1)}
    assert rig.load(("a", 0)).backlog_seconds > 1
    rig.now += 60
    assert rig.serve(fresh(2)).rank == ("a", 0)


def test_our_own_requests_in_a_late_report_are_not_foreign():
    rig = Rig(instance("a"))
    for _ in range(3):
        for key in range(4):
            rig.place(demand(fresh(1)), key)
        for key in range(4):
            rig.release(key)
        rig.scheduler.report_load([EngineLoad("a", 0, running=1, waiting=3)], rig.now)
    assert rig.load(("a", 0)).backlog_seconds == 0


def test_a_rank_whose_first_token_is_long_overdue_loses_its_hits():
    rig, prompt = Rig(instance("a", 2)).learn(), fresh(20)
    home = rig.serve(prompt).rank
    assert rig.place(demand(prompt + fresh(1))).rank == home
    rig.now += 30
    placement = rig.explain(demand(prompt + fresh(1)))
    assert (placement.rank != home, placement.reason, placement.miss_cause) == (True, "load", "traded_for_load")


@pytest.mark.parametrize(("load_tokens", "winner"), [(700, "a"), (900, "b")])
def test_motors_worked_example(load_tokens, winner):
    rig = Rig(instance("a", block_size=128), instance("b", block_size=128), policy="kv_cache_affinity")
    prompt = fresh(7)
    rig.store(("a", 0), prompt[:6], block_size=128)
    rig.store(("a", 0), prompt, HOST, block_size=128)
    rig.scheduler.announce("load", PlacementRequest("m", load_tokens), Placement(("a", 0), "load"), True, rig.now)
    assert rig.explain(PlacementRequest("m", 1000, (keys(prompt, 104, block_size=128),))).rank == (winner, 0)


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        (KvAffinity(mode="load_gated"), 1),
        (KvAffinity(mode="load_gated", load_gate_topn=3), 2),
        (KvAffinity(), 2),
        (KvAffinity(hit_rate_threshold=0.95), 0),
        (KvAffinity(load_weight=1000), 0),
    ],
)
def test_motors_gate_and_threshold(settings, winner):
    rig, prompt = Rig(instance("a", 3), policy="kv_cache_affinity", kv_affinity=settings), fresh(10)
    for rank, blocks in ((1, 2), (2, 9)):
        rig.store(("a", rank), prompt[:blocks])
        rig.scheduler.announce(rank, PlacementRequest("m", 10 * rank), Placement(("a", rank), "load"), True, rig.now)
    assert rig.explain(demand(prompt)).rank == ("a", winner)


def test_each_miss_has_its_cause():
    rig, prompt = Rig(instance("a")), fresh(10)
    assert rig.explain(demand(prompt)).miss_cause == "new_prefix"
    rig.store(("a", 0), prompt)
    assert rig.explain(demand(prompt)).miss_cause is None
    assert rig.explain(demand(prompt + fresh(2))).miss_cause is None
    rig.evict(("a", 0), prompt[7:])
    assert rig.explain(demand(prompt)).miss_cause == "evicted"
    assert (
        Rig(instance("a", token_source="none")).explain(PlacementRequest("m", 9)).miss_cause == "tokenizer_disagreement"
    )
    assert Rig(instance("a")).explain(PlacementRequest("m", 9)).miss_cause is None
    silent = Rig(replace(instance("a"), ranks=(Rank(0, 0),))).explain(demand(prompt))
    assert (silent.miss_cause, silent.candidates[0].approximate) == ("silent_rank", True)


def test_a_shadow_policy_is_scored_and_moves_nothing():
    prompts = [fresh(10) for _ in range(3)] * 2
    plain, shadowed = Rig(instance("a", 4)), Rig(instance("a", 4), shadow_policy="round_robin")
    assert [plain.serve(prompt) for prompt in prompts] == [shadowed.serve(prompt) for prompt in prompts]
    totals = shadowed.scheduler.shadow_totals()
    assert (totals["placements"], totals["agreements"]) == (6, 3)
    assert (totals["live_cached_tokens"], totals["shadow_cached_tokens"]) == (3000, 0)
    assert totals["live_predicted_seconds"] < totals["shadow_predicted_seconds"]
    assert plain.scheduler.shadow_totals() == {}


def test_explaining_reserves_nothing_and_takes_no_turn():
    rig, request = Rig(instance("a", 3)), demand(fresh(3))
    explained = [rig.explain(request) for _ in range(3)]
    assert explained == [rig.place(request)] * 3
