import base64
import json
import random
from pathlib import Path

import msgspec
import pytest

from coordinator.conductor.index.index import Index
from engine_adapters.events import (
    DEVICE,
    DISK,
    END_OF_REPLAY,
    HOST,
    Cleared,
    Removed,
    Stored,
    decode_batch,
    split_message,
)
from engine_adapters.profile import UNNAMED_ADAPTER
from tests.conductor.rig import instance

LINES = [json.loads(line) for line in (Path(__file__).parents[1] / "vectors/kv_events.jsonl").read_text().splitlines()]
MEDIA = {None: DEVICE, "GPU": DEVICE, "CPU": HOST, "CPU_PINNED": HOST}
STORE = {"type": "BlockStored", "block_hashes": [1], "parent_block_hash": None, "token_ids": [5, 6], "block_size": 2}


def frames_of(line):
    return [base64.b64decode(frame) for frame in line["frames"]]


def unsigned(value):
    return None if value is None else int(value["hex"][-16:], 16) if isinstance(value, dict) else value % (1 << 64)


def decode(*events):
    return decode_batch(msgspec.msgpack.encode([0.0, events, 0]))


def block_by_block(event):
    if isinstance(event, Removed):
        return [("removed", each, event.tier, event.group) for each in event.hashes]
    if isinstance(event, Cleared):
        return ["cleared"]
    scope = (event.adapter, event.salt, sorted(event.media or ()), event.group, event.whole_prefix)
    return [(event.hashes, event.parent, event.tokens, event.block_size, event.tier, *scope)]


def expected_block_by_block(event):
    if event["kind"] == "cleared":
        return ["cleared"]
    hashes, tier = list(map(unsigned, event["hashes"])), MEDIA[event["medium"]]
    if event["kind"] == "removed":
        return [("removed", each, tier, event["group_idx"]) for each in hashes]
    keys = [json.dumps(each) for each in event["extra_keys"] or ()]
    salt = event["cache_salt"] or ("tenant-a" if keys and "tenant-a" in keys[0] else None)
    adapter = event["lora_name"] or (UNNAMED_ADAPTER if event["lora_id"] else None)
    whole = event["spec_kind"] in (None, "full_attention", "mla_attention")
    scope = (adapter, salt, [n for n, each in enumerate(keys) if "img-" in each], event["group_idx"], whole)
    return [(hashes, unsigned(event["parent"]), event["tokens"], event["block_size"], tier, *scope)]


@pytest.mark.parametrize("line", LINES, ids=lambda line: "{engine}-{version}-{scenario}-{step}".format(**line))
def test_every_recorded_shape(line):
    seq, payload = split_message(frames_of(line))
    expected = line["expected"]
    if expected.get("end_of_replay"):
        assert seq == END_OF_REPLAY
        return
    batch = decode_batch(payload)
    assert (seq, batch.garbled) == (expected["seq"], 0)
    wanted = [part for event in expected["events"] for part in expected_block_by_block(event)]
    assert [part for event in batch.events for part in block_by_block(event)] == wanted
    # An event of an unknown type sends the batch down the slower path, which must agree.
    _, events, *_ = msgspec.msgpack.decode(payload)
    assert [part for event in decode(["Novelty"], *events).events for part in block_by_block(event)] == wanted


def test_what_is_unknown_is_ignored_and_what_is_broken_is_counted():
    ignored = [{"type": "Novelty"}, STORE | {"medium": "TAPE"}, STORE | {"ownership": "other"}]
    broken = [7, [], {}, STORE | {"block_hashes": [1.5]}, STORE | {"token_ids": "text"}]
    batch = decode(*ignored, *broken, STORE | {"novelty": 1}, ["BlockRemoved", [0], "storage", None, "tail"])
    assert (batch.events, batch.garbled) == ([Stored([1], None, [5, 6], 2), Removed([0], DISK)], len(broken))


def test_removals_merge_only_with_their_like():
    def removal(block, **fields):
        return {"type": "BlockRemoved", "block_hashes": [block]} | fields

    events = [
        removal(1),
        removal(2),
        removal(3, group_idx=1),
        removal(4, medium="CPU"),
        STORE,
        removal(1, medium="CPU"),
    ]
    assert [event.hashes for event in decode(*events).events] == [[1, 2], [3], [4], [1], [1]]


def test_a_salt_that_equals_the_adapters_name_is_still_a_salt():
    [event] = decode(STORE | {"lora_name": "x", "extra_keys": [["x", "x"]]}).events
    assert (event.adapter, event.salt, event.media) == ("x", "x", None)


def test_the_rank_may_come_first_or_be_missing_and_hashes_may_be_text():
    removal = ["BlockRemoved", ["18446744073709551615", "0xff", -2]]
    for batch in ([0, 3, [removal]], [0, [removal]]):
        assert decode_batch(msgspec.msgpack.encode(batch)).events == [Removed([(1 << 64) - 1, 255, (1 << 64) - 2])]


@pytest.mark.parametrize("payload", [b"", b"\xc0", b"\x90", b"\x91\x00", b"\x92\x00\x00", b"\x91" * 100_000])
def test_a_payload_that_is_no_batch_is_one_garbled_event(payload):
    batch = decode_batch(payload)
    assert (batch.events, batch.garbled) == ([], 1)


ODD = [None, True, -1, 0, 1, (1 << 64) - 1, 1.5, "", "x", b"", [], [[]], [None], [[1, 2, 3]], {}, {"cache_salt": 1}]


def mutated(rng, value):
    if not value or not isinstance(value, list | dict) or rng.random() < 0.15:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(rng, copy[key])
    return copy


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_batches_never_raise_in_the_decoder_or_the_index(seed):
    rng, index = random.Random(seed), Index()
    payloads = [payload for line in LINES if (payload := frames_of(line)[-1])]
    index.set_fleet([instance(ranks=2)])
    garbled = stored = 0
    for step in range(5000):
        payload = bytearray(rng.choice(payloads))
        if rng.random() < 0.3:
            position = rng.randrange(len(payload))
            payload[position : position + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        else:
            payload = msgspec.msgpack.encode([0, mutated(rng, msgspec.msgpack.decode(payload)[1])])
        batch, rank = decode_batch(bytes(payload)), ("e", rng.randrange(2))
        garbled += batch.garbled
        stored += index.apply(rank, batch.events, 0.0)
        if step % 100 == 0:
            index.drop(rank)
    assert garbled > 500
    assert stored > 100
    index.set_fleet([])
    assert not index.tree.roots
