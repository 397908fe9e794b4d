"""Events that leave something out, contradict the settings, or never stop storing."""

import pytest

from coordinator.conductor.index import anchors, rank_cache
from coordinator.conductor.index.index import Index
from engine_adapters.events import HOST, Cleared, Removed, Stored
from tests.conductor.rig import demand, engine_ids, instance, matched, prompt, stored

RANK = ("e", 0)
ONE, TWO, THREE = prompt(1, 6), prompt(2, 3), prompt(3, 2)
IDS = engine_ids(ONE)
LARGE = Stored([1], None, list(range(64)), 64)


def index_of(*events, **fields):
    index = Index()
    index.set_fleet([instance(**fields)])
    index.apply(RANK, events, 0.0)
    return index


def serve(index, tokens, cached_blocks, **fields):
    asked = demand(tokens, **fields)
    index.routed(RANK, asked, asked.keys[0], 1.0)
    index.served(RANK, asked, asked.keys[0], 0, 4 * cached_blocks, 1.1)


def test_text_before_an_sglang_image_matches_and_the_chain_goes_on_after_it():
    placeholder = 1_000_000 + (1 << 62) - 1
    tokens = [*ONE[:9], *[placeholder] * 6, *ONE[15:]]
    index = index_of(stored(tokens[:20]), stored(tokens, 5), engine="sglang")
    cache = index.ranks[RANK].cache
    assert (matched(index, ONE), len(cache.device), cache.counts["garbled"], cache.counts["unplaced"]) == (2, 6, 0, 0)
    assert matched(index, [token % (1 << 32) for token in tokens]) == 2


@pytest.mark.parametrize("scope", [{"salt": "red"}, {"adapter": "x"}])
@pytest.mark.parametrize("on_device", [6, 2])
def test_vllms_offloaded_blocks_stay_with_their_salt_or_adapter(scope, on_device):
    index = index_of(stored(ONE[: 4 * on_device], **scope), stored(ONE, tier=HOST), Removed(IDS))
    assert (matched(index, ONE, tier="host"), matched(index, ONE, tier="host", **scope)) == (0, 6)


def test_vllms_offloaded_image_does_not_match_text():
    index = index_of(stored(ONE, media={2: b"image"}), stored(ONE, tier=HOST), Removed(IDS))
    assert matched(index, ONE, tier="host") == 2


@pytest.mark.parametrize(("engine", "salt", "hit"), [("vllm", None, 6), ("vllm", "red", 0), ("sglang", "red", 6)])
def test_an_unknown_offloaded_prompt_counts_as_plain_only_if_it_cannot_be_a_tenants(engine, salt, hit):
    index = index_of(engine=engine)
    serve(index, TWO, 0, salt=salt)
    index.apply(RANK, [stored(ONE, tier=HOST)], 2.0)
    assert matched(index, ONE, tier="host") == hit


@pytest.mark.parametrize(("engine", "in_host"), [("vllm", 6), ("sglang", 0), ("npu_worker", 0)])
def test_a_clear_empties_the_tiers_that_the_engine_empties(engine, in_host):
    index = index_of(stored(ONE), stored(ONE, tier=HOST), Cleared(), engine=engine)
    assert (matched(index, ONE), matched(index, ONE, tier="host")) == (0, in_host)


@pytest.mark.parametrize(("reported", "left"), [(6, 3), (0, 0)])
def test_the_first_hit_after_a_clear_shows_whether_vllm_reset_its_connector_too(reported, left):
    index = index_of(stored(ONE, tier=HOST), stored(TWO, tier=HOST), Cleared())
    serve(index, THREE, 0)
    serve(index, ONE, reported)
    serve(index, ONE, 0)
    assert matched(index, TWO, tier="host") == left


def test_stray_stores_of_a_larger_size_change_nothing():
    index = index_of(stored(ONE), LARGE, LARGE, stored(TWO), LARGE, LARGE, stored(THREE))
    assert (index.block_size("e"), [matched(index, each) for each in (ONE, TWO, THREE)]) == (4, [6, 3, 2])


@pytest.mark.parametrize("strays", [1, 2, 10])
@pytest.mark.parametrize("block_by_block", [False, True])
def test_the_right_size_comes_back_after_a_wrong_one_was_adopted(strays, block_by_block):
    index = index_of(*[LARGE] * strays)
    assert index.block_size("e") == 64
    chain = [stored(ONE[: 4 * (n + 1)], n) for n in range(6)]
    index.apply(RANK, chain if block_by_block else [stored(ONE), stored(TWO), stored(THREE)], 1.0)
    assert (index.block_size("e"), matched(index, ONE)) == (4, 6)


def test_a_size_that_keeps_coming_is_adopted_with_all_its_stores():
    prompts = [prompt(seed, 2, 8) for seed in range(3)]
    index = index_of(stored(ONE), *(stored(tokens, size=8) for tokens in prompts))
    assert [matched(index, tokens, size=8) for tokens in prompts] == [2, 2, 2]


def test_short_pages_of_the_configured_size_do_not_unsettle_the_real_one():
    prompts = [prompt(seed, 2, 8) for seed in range(3)]
    short_pages = [Stored([seed], None, prompt(seed, 1), 4) for seed in range(9)]
    index = index_of(*(stored(tokens, size=8) for tokens in prompts), *short_pages)
    assert matched(index, prompts[0], size=8) == 2


def test_a_rank_that_never_removes_stays_near_its_capacity_and_keeps_what_is_used(caplog):
    index = index_of(stored(ONE), capacity_tokens=400)
    for seed in range(10, 400):
        index.apply(RANK, [stored(prompt(seed, 5))], 1.0)
        serve(index, ONE, 6)
        assert len(index.ranks[RANK].cache.device) <= 150
    assert [matched(index, each) for each in (ONE, prompt(10, 5), prompt(380, 5), prompt(399, 5))] == [6, 0, 5, 5]
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(("fields", "size", "blocks"), [({}, 4, 100), ({}, 16, 100), ({"hybrid": True}, 4, 600)])
def test_a_full_rank_loses_nothing(fields, size, blocks):
    tokens = prompt(1, blocks, size)
    assert matched(index_of(stored(tokens, size=size), capacity_tokens=400, **fields), tokens, size=size) == blocks


@pytest.mark.parametrize("limit", [("MAX_ANCHORS", 10), ("MAX_ANCHORED_BYTES", 9 * 5 * 8)])
def test_slower_tiers_and_anchors_are_bounded_too(monkeypatch, limit):
    monkeypatch.setattr(rank_cache, "MAX_TIER_BLOCKS", 100)
    monkeypatch.setattr(anchors, *limit)
    index = index_of()
    cache = index.ranks[RANK].cache
    serve(index, ONE, 0)
    for seed in range(10, 100):
        ids = engine_ids(tokens := prompt(seed, 5))
        orphan = Stored([seed], seed + 1000, ONE[-4:], 4)
        index.apply(RANK, [stored(tokens), Stored(ids, None, [], 0, HOST), Removed(ids), orphan], 2.0)
    assert (75 <= len(cache.tiers[HOST]) <= 100, len(cache.anchors.by_parent)) == (True, 10)
    index.set_fleet([])
    assert not index.tree.roots
