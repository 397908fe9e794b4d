"""However large or odd a batch is, it is applied in small parts. Cost is counted in calls and memory, not in time."""

import asyncio
import random
import sys
import tracemalloc

import msgspec
import pytest

from coordinator.conductor.index.index import Index
from coordinator.ipc import conductor as m
from engine_adapters import event_parts, msgpack_counting
from engine_adapters.event_parts import decode_in_parts
from engine_adapters.events import decode_batch
from tests.conductor.rig import demand, engine_ids, instance, matched, prompt, until, wire_removed, wire_stored

RANK = ("e", 0)
LONG = list(range(4 * 20_000))


def encode(*events):
    return msgspec.msgpack.encode([0.0, events, 0])


def new_index(**fields):
    index = Index()
    index.set_fleet([instance(**fields)])
    return index


def long_store(**fields):
    head = {"type": "BlockStored", "block_hashes": list(range(len(LONG) // 4)), "parent_block_hash": None}
    return head | {"token_ids": LONG, "block_size": 4} | fields


def random_event(rng, prompts):
    tokens = rng.choice(prompts)
    ids, first = engine_ids(tokens), rng.choice([0, 0, rng.randrange(12)])
    image = [[["image", 0]] if position == 9 else None for position in range(first, len(ids))]
    store = wire_stored(tokens, first, extra_keys=image if tokens is prompts[0] else None)
    return rng.choice(
        [
            store,
            store,
            wire_stored(tokens, first, token_ids=tokens[:-1]),
            wire_stored(tokens, first, token_ids=[], block_size=0, medium="CPU"),
            wire_removed(ids[first:][::-1]),
            ["BlockRemoved", ids[first:], "CPU"],
            rng.choice([7, {"type": "Novelty"}, ["AllBlocksCleared"]]),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_do_what_the_whole_does(seed, monkeypatch):
    for name, value in {"PART_EVENTS": 3, "PART_BLOCKS": 5, "PART_BYTES": 400, "MAX_OTHER_BYTES": 200}.items():
        monkeypatch.setattr(event_parts, name, value)
    rng, prompts = random.Random(seed), [prompt(n, 12) for n in range(4)]
    whole, parted, hits = new_index(), new_index(), 0
    for _ in range(60):
        payload = encode(*(random_event(rng, prompts) for _ in range(rng.randrange(10))))
        batch, parts = decode_batch(payload), list(decode_in_parts(payload))
        whole.apply(RANK, batch.events, 0.0)
        for part in parts:
            parted.apply(RANK, part.events, 0.0)
        ours, expected = (
            [matched(index, tokens, tier=tier) for tokens in prompts for tier in ("device", "host")]
            for index in (parted, whole)
        )
        assert (ours, sum(part.garbled for part in parts)) == (expected, batch.garbled)
        hits += any(expected)
    assert hits > 30


def many(make, count):
    return [make(n) for n in range(1, count + 1)]


def one_block(n, parent, tokens=(1, 1, 1, 1), size=4):
    return ["BlockStored", [n], parent, tokens, size]


COSTLY = {
    "one long store": lambda: [long_store()],
    "the same store again": lambda: [long_store(), long_store()],
    "a shuffled removal": lambda: [long_store(), wire_removed(random.Random(0).sample(range(20_000), 20_000))],
    "a copy by hash": lambda: [long_store(), long_store(token_ids=[], medium="CPU")],
    "one place under many hashes": lambda: [*many(lambda n: one_block(n, None), 3000), wire_removed([*range(3001)])],
    "orphans in a repeating prompt": lambda: many(lambda n: ["BlockStored", [n, -n], n << 20, [1] * 7 + [2], 4], 70),
    "sizes that keep changing": lambda: many(lambda n: one_block(n, None, [1] * (4 + n // 3 % 9), 4 + n // 3 % 9), 900),
    "clears": lambda: [["AllBlocksCleared"]] * 2000,
    "junk": lambda: [[]] * 5000,
}
MAX_CALLS_A_PART = 300_000


@pytest.mark.parametrize("name", COSTLY)
def test_no_part_takes_many_calls(name):
    index, calls, most = new_index(), 0, 0
    asked = demand([1] * 4 * 20_000)
    index.routed(RANK, asked, asked.keys[0], 0.0)
    parts = decode_in_parts(encode(*COSTLY[name]()))

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        for part in parts:
            index.apply(RANK, part.events, 0.0)
            calls, most = 0, max(most, calls)
    finally:
        sys.setprofile(None)
    assert 0 < most < MAX_CALLS_A_PART


@pytest.mark.parametrize("as_array", [False, True])
def test_one_event_at_its_limits_is_decoded_in_parts(as_array, monkeypatch):
    """With hashes as bytes and tokens as pairs, the forms that cost the most."""
    monkeypatch.setattr(event_parts, "PART_ITEMS", 1000)
    hashes, pairs = [n.to_bytes(32) for n in range(20_000)], [(token, 0) for token in LONG]
    event = ["BlockStored", hashes, None, pairs, 4] if as_array else long_store(block_hashes=hashes, token_ids=pairs)
    index, calls, most = new_index(), 0, 0
    list(decode_in_parts(encode(event)))  # Compiles the patterns.
    parts = decode_in_parts(encode(event))

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    try:
        sys.setprofile(count)
        for part in parts:
            sys.setprofile(None)
            index.apply(RANK, part.events, 0.0)
            calls, most = 0, max(most, calls)
            sys.setprofile(count)
    finally:
        sys.setprofile(None)
    assert (matched(index, LONG), most < 2000) == (20_000, True)


async def test_a_large_cache_is_cleared_in_parts(conductors, engines):
    engine, client = engines(), await conductors()
    await client.set_fleet(instance(sources=[engine.source]))
    await until(client.states, ["live"])
    await engine.heard()
    index, seen = client.service.index, set()
    cache = index.ranks[RANK].cache
    engine.publish(*many(lambda n: one_block(n, None, [n] * 4), 6000))
    engine.publish(["AllBlocksCleared"], one_block(9000, None))
    async with asyncio.timeout(60):
        while not cache.counts["cleared"]:
            seen |= {len(cache.device)} if cache.counts["stored"] >= 6000 else set()
            await asyncio.sleep(0)
    assert (any(1 < blocks < 6000 for blocks in seen), len(cache.device)) == (True, 1)
    asked = [demand([n] * 5) for n in (2, 6000)]
    assert [index.how_lost(each, each.keys[0], 0) for each in asked] == ["cleared"] * 2


async def test_a_large_cache_is_dropped_in_parts_during_which_it_matches_nothing(conductors, engines):
    engine, client = engines(), await conductors()
    await client.set_fleet(instance(sources=[engine.source]))
    await until(client.states, ["live"])
    await engine.heard()
    index, trust_by_blocks = client.service.index, {}
    entry = index.ranks[RANK]
    engine.publish(*many(lambda n: one_block(n, None, [n] * 4), 6000))
    async with asyncio.timeout(60):
        while entry.cache.counts["stored"] < 6000:
            await asyncio.sleep(0)
        client.service.ingest.by_rank[RANK].drop()
        engine.publish(one_block(9000, None, [9000] * 4))
        while entry.cache.counts["stored"] == 6000:
            trust_by_blocks[len(entry.cache.device)] = entry.trusted
            await asyncio.sleep(0)
    assert {trusted for blocks, trusted in trust_by_blocks.items() if 0 < blocks < 6000} == {False}
    assert (len(entry.cache.device), entry.trusted, matched(index, [9000] * 5)) == (1, True, 1)


def test_a_batch_of_too_many_items_never_reaches_the_decoder(monkeypatch):
    monkeypatch.setattr(event_parts, "MAX_BATCH_ITEMS", 150_000)
    assert not any(part.garbled for part in decode_in_parts(encode(long_store())))
    monkeypatch.setattr(event_parts, "_decode_envelope", lambda payload: pytest.fail("it was decoded"))
    parts = list(decode_in_parts(encode(long_store(junk=[1] * 100_000))))
    assert (sum(part.garbled for part in parts), len(parts) > 4) == (1, True)


def test_items_of_every_kind_are_counted_exactly():
    rng = random.Random(0)
    sizes = (1, 2, 4, 8, 16, 31, 32, 255)
    short = [None, True, 0.5, [], {}, *(sign << bits for sign in (1, -1) for bits in (0, 7, 15, 31, 62))]
    short += [each * size for each in ("a", b"\xc5") for size in sizes]
    short += [msgspec.msgpack.Ext(1, b"a" * size) for size in sizes[:5]]
    long = [
        make(size)
        for make in ("a".__mul__, bytes, lambda n: msgspec.msgpack.Ext(1, bytes(n)))
        for size in (256, 1 << 16)
    ]
    for _ in range(20):
        longs = rng.sample(long, 2)
        values = [*rng.choices(short, k=rng.randrange(3000)), *longs]
        rng.shuffle(values)
        items = 1 + len(values) + len(longs) * (msgpack_counting.LONG_ITEM_COUNT - 1)
        for limit in (items - 1, items):
            with pytest.raises(StopIteration) as end:
                steps = msgpack_counting.has_at_most(msgspec.msgpack.encode(values), limit, None)
                while True:
                    next(steps)
            assert end.value.value == (limit == items)


MILLION_LISTS = msgspec.Raw(b"\xdd" + (1 << 20).to_bytes(4) + b"\x90" * (1 << 20))


@pytest.mark.parametrize("field", ["block_hashes", "parent_block_hash", "token_ids", "extra_keys", "ownership", None])
def test_bytes_that_would_each_become_an_object_are_refused_unread(field):
    good = wire_stored(prompt(1, 1))
    payload = encode(good | {field: MILLION_LISTS}, good) if field else msgspec.msgpack.encode([0, MILLION_LISTS])
    tracemalloc.start()
    try:
        parts = list(decode_in_parts(payload))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (sum(part.garbled for part in parts), sum(len(part.events) for part in parts)) == (1, bool(field))
    assert peak_bytes < 10 * len(payload)


def test_many_lists_in_a_small_event_are_refused():
    parts = list(decode_in_parts(encode(wire_stored(prompt(1, 1), extra_keys=[[]] * 100_000))))
    assert (sum(part.garbled for part in parts), sum(len(part.events) for part in parts)) == (1, 0)


@pytest.mark.parametrize("spell", [int, lambda n: -n, lambda n: n.to_bytes(32), str, "{:064x}".format])
def test_a_long_list_is_cut_between_items_of_every_width(spell, monkeypatch):
    monkeypatch.setattr(event_parts, "PART_BYTES", 100)
    monkeypatch.setattr(event_parts, "PART_ITEMS", 7)
    payload = encode(wire_removed([]) | {"block_hashes": [spell((1 << bits) - 1) for bits in range(64)]})
    assert [event for part in decode_in_parts(payload) for event in part.events] == decode_batch(payload).events != []


def test_damaged_batches_never_raise():
    rng, prompts, index = random.Random(0), [prompt(n, 12) for n in range(4)], new_index(capacity_tokens=64)
    payloads = [encode(*(random_event(rng, prompts) for _ in range(4))) for _ in range(30)]
    garbled = stored = 0
    for _ in range(2000):
        payload = bytearray(rng.choice(payloads))
        position = rng.randrange(len(payload))
        payload[position : position + rng.choice([1, 1, 1, 0, 9])] = rng.randbytes(1)
        for part in decode_in_parts(bytes(payload)):
            garbled += part.garbled
            stored += index.apply(RANK, part.events, 0.0)
    assert (garbled > 200, stored > 200, len(index.ranks[RANK].cache.device) <= 64) == (True, True, True)
    index.set_fleet([])
    assert not index.tree.roots


async def test_the_loop_runs_while_a_large_batch_is_applied_and_later_batches_wait_for_it(conductors, engines):
    engine, client = engines(), await conductors()
    await client.set_fleet(instance(sources=[engine.source]))
    await until(client.states, ["live"])
    await engine.heard()
    cache, seen = client.service.index.ranks[RANK].cache, set()
    engine.publish(long_store())
    engine.publish(wire_removed([15_000]))
    async with asyncio.timeout(60):
        while not cache.counts["removed"]:
            seen.add(len(cache.device))
            await asyncio.sleep(0)
    assert any(0 < blocks < 20_000 for blocks in seen)
    assert await client.cached(LONG) == {0: 15_000}


async def test_a_stray_block_size_does_no_harm_when_it_is_replayed(conductors, engines):
    engine, client = engines(), await conductors()
    tokens = prompt(1, 5)
    engine.publish(wire_stored(prompt(2, 1, 64), size=64))
    engine.publish(wire_stored(tokens[:12]), wire_stored(prompt(3, 1, 64), size=64), wire_stored(tokens, 3))
    await client.set_fleet(instance(sources=[engine.source]))
    await until(lambda: client.cached(tokens), {0: 5})


async def test_resync_after_a_stray_block_size_leaves_an_index_that_works(conductors, engines):
    """The stray event is still in the replay buffer, so the resync meets it again."""
    engine, client, tokens = engines(), await conductors(), prompt(1, 5)
    await client.set_fleet(instance(sources=[engine.source]))
    await until(client.states, ["live"])
    await engine.heard()
    engine.publish(wire_stored(prompt(2, 1, 64), size=64))

    async def has_heard():
        return (await client.status())[0].stream.last_event_age_seconds is not None

    await until(has_heard)
    engine.publish(wire_stored(tokens))
    await client.channel.call(m.Resync(0, RANK), m.Done, 30)
    await until(lambda: client.cached(tokens), {0: 5})
