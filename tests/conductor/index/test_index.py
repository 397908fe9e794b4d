import math

import pytest

from coordinator.conductor.index.index import Index
from engine_adapters.events import DISK, HOST, Cleared, Removed, Stored
from engine_adapters.profile import UNNAMED_ADAPTER
from tests.conductor.rig import demand, engine_ids, instance, matched, prompt, stored

RANK = ("e", 0)
ONE, TWO, THREE = prompt(1, 6), prompt(2, 3), prompt(3, 2)
IDS = engine_ids(ONE)


def index_of(*events, **fields):
    index = Index()
    index.set_fleet([instance(**fields)])
    index.apply(RANK, events, 0.0)
    return index


def route(index, tokens, now=1.0, **fields):
    asked = demand(tokens, **fields)
    index.routed(RANK, asked, asked.keys[0], now)
    return asked


def serve(index, tokens, cached_blocks, now=1.0, meanwhile=(), **fields):
    promised = 4 * matched(index, tokens, **fields)
    asked = route(index, tokens, now, **fields)
    index.apply(RANK, meanwhile, now + 0.1)
    index.served(RANK, asked, asked.keys[0], promised, None if cached_blocks is None else 4 * cached_blocks, now + 0.2)


def test_a_hole_ends_the_match_until_it_is_filled():
    index = index_of(stored(ONE), Removed([IDS[2]]))
    assert matched(index, ONE) == 2
    index.apply(RANK, [stored(ONE[:12], 2)], 1.0)
    assert matched(index, ONE) == 6


@pytest.mark.parametrize(("engine", "after_one_removal"), [("vllm", 6), ("sglang", 0)])
def test_a_hash_stored_twice(engine, after_one_removal):
    index = index_of(stored(ONE), stored(ONE), Removed(IDS), engine=engine)
    assert matched(index, ONE) == after_one_removal
    index.apply(RANK, [Removed(IDS)], 1.0)
    assert matched(index, ONE) == 0


@pytest.mark.parametrize("size", [512, 16])
def test_the_events_block_size_wins_with_one_warning(caplog, size):
    tokens = prompt(1, 3, size)
    one_by_one = [stored(tokens[: size * (n + 1)], n, size) for n in range(3)]
    index = index_of(*one_by_one, block_size=128, ranks=2)
    index.set_fleet([instance(block_size=128, ranks=2, state="cordoned")])
    index.drop(("e", 1))
    index.apply(("e", 1), one_by_one, 1.0)
    assert index.block_size("e") == size
    assert matched(index, tokens, size=size) == matched(index, tokens, ("e", 1), size) == 3
    [warning] = caplog.messages
    assert "128" in warning
    assert str(size) in warning


def test_a_short_last_page_changes_nothing(caplog):
    short = Stored([7], None, [1, 2], 2)
    index = index_of(short, stored(ONE), Stored([8], IDS[-1], [1, 2], 2), Removed([7, 8]))
    assert (index.block_size("e"), matched(index, ONE), caplog.messages) == (4, 6, [])


def test_a_restart_may_bring_a_smaller_block_size():
    index = index_of(stored(ONE))
    index.drop(RANK)
    index.apply(RANK, [stored(ONE, size=2)], 1.0)
    assert matched(index, ONE, size=2) == 12


@pytest.mark.parametrize("main", [0, 1])
def test_a_window_group_neither_adds_nor_removes(main):
    window = {"group": 1 - main, "whole_prefix": False}
    index = index_of(stored(TWO, **window), stored(ONE, group=main), stored(ONE, **window))
    index.apply(RANK, [Removed(IDS, group=1 - main)], 1.0)
    assert (matched(index, ONE), matched(index, TWO)) == (6, 0)
    index.apply(RANK, [Removed(IDS[3:], group=main)], 1.0)
    assert matched(index, ONE) == 3


def test_a_group_of_no_named_kind_that_skips_blocks_is_not_followed():
    skipping = Stored(IDS[-1:], None, ONE, 4, group=0)
    index = index_of(stored(TWO, group=0), stored(TWO, group=1), skipping, stored(ONE, group=1), Removed(IDS, group=0))
    assert matched(index, ONE) == 6


def test_plain_adapter_and_salt_are_three_caches():
    index = index_of(stored(ONE[:4]), stored(ONE[:8], scope="a", adapter="x"), stored(ONE[:12], scope="s", salt="x"))
    index.apply(RANK, [stored(ONE[:16], 3, scope="s")], 1.0)
    assert [matched(index, ONE, **scope) for scope in ({}, {"adapter": "x"}, {"salt": "x"}, {"salt": "y"})] == [
        1,
        2,
        4,
        0,
    ]


def test_where_events_hide_the_salt_its_blocks_match_and_are_never_deleted():
    index = index_of(stored(ONE, scope="red"), stored(ONE, scope="blue"), version="0.11.0")
    assert matched(index, ONE, salt="red") == 6
    for _ in range(10):
        serve(index, ONE, 0, salt="green")
        serve(index, ONE, 0)
    index.apply(RANK, [Removed(engine_ids(ONE, scope="red"))], 2.0)
    assert matched(index, ONE, salt="blue") == 6
    index.apply(RANK, [Removed(engine_ids(ONE, scope="blue"))], 2.0)
    assert not index.tree.roots


def test_an_adapter_known_only_by_number_is_kept_from_the_base_model():
    index = index_of(stored(ONE, adapter=UNNAMED_ADAPTER), version="0.11.0")
    assert (matched(index, ONE), matched(index, ONE, adapter="x")) == (0, 6)


def test_events_that_show_a_salt_outrank_the_version():
    index = index_of(stored(ONE, salt="red"), stored(TWO), version="0.11.0")
    assert (matched(index, ONE, salt="red"), matched(index, TWO, salt="red")) == (6, 0)


def test_placeholder_tokens_of_an_image_do_not_match_text():
    assert matched(index_of(stored(ONE, media={2: b"image"})), ONE) == 2


def test_tiers_continue_where_the_faster_one_stops():
    by_hash = [Stored(IDS[2:4], None, [], 0, HOST), Stored(IDS[4:5], None, [], 0, DISK)]
    index = index_of(stored(ONE), *by_hash)
    assert [matched(index, ONE, tier=tier) for tier in ("device", "host", "disk")] == [6, 0, 0]
    index.apply(RANK, [Removed(IDS[2:])], 1.0)
    assert [matched(index, ONE, tier=tier) for tier in ("device", "host", "disk")] == [2, 4, 5]
    index.apply(RANK, [Removed(IDS[1:2])], 1.0)
    assert [matched(index, ONE, tier=tier) for tier in ("device", "host", "disk")] == [1, 0, 0]


def test_inferred_ancestors_last_while_a_confirmed_child_does():
    index = index_of(stored(ONE + TWO, 6))
    assert matched(index, ONE) == 0
    route(index, ONE + TWO)
    index.apply(RANK, [stored(ONE + TWO + prompt(9, 1), 6), stored(ONE + THREE, 6)], 2.0)
    assert (matched(index, ONE + TWO + prompt(9, 1)), matched(index, ONE + THREE)) == (10, 8)
    index.apply(RANK, [Removed(engine_ids(ONE + TWO + prompt(9, 1))[6:])], 3.0)
    assert matched(index, ONE + TWO) == 6
    index.apply(RANK, [Removed(engine_ids(ONE + THREE)[6:])], 4.0)
    assert not index.tree.roots


def test_the_eviction_of_an_anchors_parent_ends_it():
    index = index_of()
    route(index, ONE + TWO)
    index.apply(RANK, [stored(ONE + TWO, 6), Removed(IDS[-1:])], 2.0)
    assert matched(index, ONE + TWO) == 0


def test_a_store_that_fits_two_prompts_is_not_anchored():
    index = index_of()
    route(index, ONE + TWO)
    route(index, THREE + TWO)
    index.apply(RANK, [stored(ONE + TWO, 6)], 2.0)
    assert not index.tree.roots
    assert index.ranks[RANK].cache.counts["unplaced"] == 3


def test_an_eviction_tells_when_the_block_was_last_used():
    index = index_of(stored(ONE))
    assert math.isnan(index.evicted_last_use()[0])
    route(index, ONE[:16], now=5.0)
    route(index, ONE[:8] + TWO, now=9.0)
    seen = []
    for first in (4, 2, 0):
        index.apply(RANK, [Removed(IDS[first : first + 2][::-1])], 10.0)
        seen.append(index.evicted_last_use()[0])
    assert seen == [0.0, 5.0, 9.0]


def test_evicted_blocks_are_remembered_after_the_tree_forgets_them():
    index = index_of(stored(ONE), Removed(IDS[2:]))

    def evicted(tokens, **fields):
        asked = demand(tokens, **fields)
        return [block for block in range(7) if index.how_lost(asked, asked.keys[0], block) == "evicted"]

    assert (evicted(ONE), evicted(ONE, salt="x"), evicted(TWO + ONE)) == ([2, 3, 4, 5], [], [])


def test_blocks_that_repeatedly_miss_are_deleted():
    index = index_of(stored(ONE), stored(ONE))
    for cached in (2, 2, 6, 2, None, 2):
        serve(index, ONE, cached)
    assert matched(index, ONE) == 6
    serve(index, ONE, 2)
    assert (matched(index, ONE), index.ranks[RANK].drift.blocks) == (2, 4)


def test_a_rank_that_misses_prompt_after_prompt_keeps_only_what_it_stored_again():
    prompts = [prompt(seed, 3) for seed in range(4)]
    index = index_of(*map(stored, prompts))
    for tokens in prompts[:3]:
        serve(index, tokens, 0)
    serve(index, prompts[3], 0, meanwhile=[stored(prompts[3])])
    assert [matched(index, tokens) for tokens in prompts] == [3, 3, 0, 3]
    index.apply(RANK, [Removed(engine_ids(prompts[3]))], 2.0)
    assert matched(index, prompts[3]) == 0


def test_a_recomputed_last_block_is_not_drift():
    index = index_of(stored(ONE))
    for _ in range(10):
        serve(index, ONE, 5)
    assert matched(index, ONE) == 6


def test_a_hybrid_models_shortfall_is_learnt_and_nothing_is_deleted():
    index = index_of(stored(ONE), hybrid=True)
    for _ in range(10):
        serve(index, ONE, 4)
    assert (matched(index, ONE), len(index.ranks[RANK].cache.device), index.ranks[RANK].drift.blocks) == (4, 6, 0)
    for _ in range(15):
        serve(index, ONE, 6)
    assert matched(index, ONE) == 6


def test_a_rank_without_events_is_approximated_within_its_capacity():
    index = index_of(sources=[None], capacity_tokens=40)
    for tokens in (ONE, TWO, ONE, THREE):
        serve(index, tokens, None)
    assert index.approximate_slots() == 1
    assert [matched(index, tokens) for tokens in (ONE, TWO, THREE)] == [6, 2, 2]
    assert matched(index, ONE, salt="x") == 0
    assert not index.tree.roots


def test_events_without_parents_are_not_used():
    index = index_of(stored(ONE), engine="sglang", version="0.5.5")
    assert (matched(index, ONE), index.approximate_slots()) == (0, 1)


@pytest.mark.parametrize("tokens", [[1, 2, 3], [1, 2, 3, -4], [1, 2, 3, 1 << 64], [1, 2, 3, (4, 5)]])
def test_a_store_with_impossible_tokens_is_counted_and_skipped(tokens):
    index = index_of(Stored([1], None, tokens, 4), stored(ONE))
    assert (index.ranks[RANK].cache.counts["garbled"], matched(index, ONE)) == (1, 6)


def test_a_reused_slot_starts_empty():
    index = index_of(stored(ONE))
    index.set_fleet([instance("other")])
    assert (index.slot(("other", 0)), matched(index, ONE, ("other", 0))) == (0, 0)


def test_a_prompt_longer_than_a_run():
    tokens = list(range(4 * 2500))
    index = index_of(Stored(list(range(2500)), None, tokens, 4))
    assert matched(index, tokens) == 2500
    for blocks in (0, 1, 31, 32, 33, 511, 512, 700, 1023, 1024, 1025, 2499):
        assert matched(index, tokens[: 4 * blocks]) == matched(index, tokens[: 4 * blocks] + [7] * 9000) == blocks
    index.apply(RANK, [Removed(list(range(2499, 1023, -1)))], 1.0)
    assert matched(index, tokens) == 1024
    index.apply(RANK, [Cleared()], 2.0)
    assert not index.tree.roots
