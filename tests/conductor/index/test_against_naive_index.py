"""Random histories, applied to the index and to a dictionary of whole prefixes."""

import random
from collections import Counter

import msgspec
import pytest

from coordinator.conductor.index import tier_blocks, tree
from coordinator.conductor.index.index import Index
from coordinator.conductor.snapshot import rank_dump
from coordinator.conductor.snapshot.rank_dump import RankDump, dump_rank, restore_rank
from coordinator.core.blocks import HASH_BYTES
from engine_adapters.events import Cleared, Removed, Stored
from tests.conductor.rig import engine_ids, instance, matched

SIZE = 1
FLEET = [instance("v", 2, block_size=SIZE), instance("s", 2, block_size=SIZE, engine="sglang")]
RANKS = [(each.id, rank.dp_rank) for each in FLEET for rank in each.ranks]


class NaiveRank:
    def __init__(self, profile):
        self.counts_duplicates, self.traits = profile.counts_duplicates, profile.events
        self.has_salts = False
        self.tiers = [Counter(), Counter(), Counter()]
        self.meaning = {}

    def knows(self, block_id):
        return any(tier[block_id] for tier in self.tiers)

    def apply(self, event):
        if isinstance(event, Cleared):
            for tier in self.tiers[:1] if self.traits.clear_keeps_offloaded else self.tiers:
                tier.clear()
        elif isinstance(event, Removed):
            self.tiers[event.tier] -= Counter(event.hashes)
        elif not event.tokens:
            self.hold(event.tier, filter(self.knows, event.hashes))
        elif (prefix := self.prefix_of(event)) is not None:
            self.has_salts |= prefix[0] is not None
            for count, block_id in enumerate(event.hashes, 1):
                self.meaning[block_id] = prefix + tuple(event.tokens[:count])
            self.hold(event.tier, event.hashes)

    def prefix_of(self, event):
        if event.tier and not self.traits.offload_shows_scope:
            if self.knows(event.hashes[0]):
                return self.meaning[event.hashes[0]][:-1]
            if event.parent is None and event.salt is None and self.has_salts:
                return None
        if event.parent is None:
            return (event.salt,)
        return self.meaning[event.parent] if self.knows(event.parent) else None

    def hold(self, tier, ids):
        for block_id in ids:
            self.tiers[tier][block_id] = self.tiers[tier][block_id] * self.counts_duplicates + 1

    def match(self, tokens, salt):
        ends, end = [], 0
        for tier in self.tiers:
            held, start = {self.meaning[block_id] for block_id in tier}, end
            while end < len(tokens) and (salt, *tokens[: end + 1]) in held:
                end += 1
            ends.append(end if end > start else 0)
        return ends


def random_prompt(rng, prompts):
    base, salt = rng.choice(prompts) if prompts and rng.random() < 0.9 else ([], rng.choice([None, None, "x"]))
    return base[: rng.randint(0, 14)] + rng.choices(range(3), k=rng.randint(1, 6)), salt


def random_event(rng, prompts):
    if rng.random() < 0.3 or not prompts:
        prompts.append(random_prompt(rng, prompts))
    tokens, salt = rng.choice(prompts[-12:])
    # A second scope gives the same blocks other ids, as EAGLE does.
    ids = engine_ids(tokens, SIZE, (salt, rng.random() < 0.1))
    start = rng.choice([0, rng.randrange(len(ids))])
    end = rng.choice([len(ids), rng.randint(start + 1, len(ids))])
    tier, roll = rng.choice([0, 0, 0, 1, 2]), rng.random()
    if roll < 0.45:
        return Stored(ids[start:end], ids[start - 1] if start else None, tokens[start:end], SIZE, tier, salt=salt)
    if roll < 0.55:
        return Stored(ids[start:end], None, [], 0, rng.choice([1, 2]))
    part = ids[start:end]
    return Cleared() if roll > 0.99 else Removed(rng.choice([part, part[::-1], rng.sample(part, len(part))]), tier)


@pytest.mark.parametrize("seed", range(16))
def test_matches_agree_and_nothing_is_left_behind(seed, monkeypatch):
    for module in (tree, tier_blocks):
        monkeypatch.setattr(module, "MAX_RUN_BYTES", HASH_BYTES * [3, 1024][seed % 2])
    monkeypatch.setattr(rank_dump, "_RUNS_PER_SLICE", 1)
    rng, prompts, index = random.Random(seed), [], Index()
    index.set_fleet(FLEET)
    naive = {(each.id, rank.dp_rank): NaiveRank(each.profile) for each in FLEET for rank in each.ranks}

    def change(rank):
        event = random_event(rng, prompts)
        naive[rank].apply(event)
        index.apply(rank, [event], 0.0)

    hits = 0
    for _ in range(500):
        rank = rng.choice(RANKS)
        change(rank)
        if rng.random() < 0.03:
            # A dump and its restoration must change nothing, whatever other ranks do between the slices.
            cache, others, dumped = index.ranks[rank].cache, [other for other in RANKS if other != rank], []
            for _ in dump_rank(cache, dumped):
                change(rng.choice(others))
            index.drop(rank)
            for _ in restore_rank(cache, msgspec.msgpack.decode(dumped[0], type=RankDump), 0.0):
                change(rng.choice(others))
        tokens, salt = rng.choice(prompts[-12:])
        for rank in RANKS:
            found = [matched(index, tokens, rank, SIZE, tier, salt=salt) for tier in ("device", "host", "disk")]
            assert found == naive[rank].match(tokens, salt)
            hits += any(found)
    assert hits > 100
    for rank in RANKS:
        for tier, held in enumerate(naive[rank].tiers):
            assert len(index.ranks[rank].cache.tiers[tier]) == len(held)
            index.apply(rank, [Removed(list(held.elements()), tier)], 0.0)
    assert not index.tree.roots
