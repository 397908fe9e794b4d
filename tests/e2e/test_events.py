"""What /explain predicts as an engine's event stream goes through its faults."""

import itertools
import socket
import sys

import pytest

from tests.support.cache import Stored
from tests.support.client import COMPLETIONS, request_body
from tests.support.serving import model_of
from tests.support.waiting import eventually

_starts = itertools.count(1000, 7)


def fresh(engine, blocks=4):
    """The body of a prompt that no other shares, one token longer than these blocks."""
    start = next(_starts)
    return request_body(COMPLETIONS, engine.model, list(range(start, start + blocks * engine.block_size + 1)), 1)


def settle(coordinator, engine, rank=0):
    """Returns when all that the rank has published has been applied."""
    marker = fresh(engine, 1)
    engine.warm(rank, marker["prompt"])
    coordinator.wait_hits(marker, {(engine.id, rank): engine.block_size})


def test_the_events_block_size_wins_over_the_configured_one(serve, vllm):
    engine = vllm(block_size=512, dp_size=2)
    coordinator = serve(engine, models=[model_of(engine, instances=[engine.config(block_size=128)])])
    for rank in (0, 1, 1):
        body = fresh(engine, 2)
        engine.warm(rank, body["prompt"])
        coordinator.wait_hits(body, {(engine.id, rank): 1024})
    assert coordinator.post(COMPLETIONS, body).predicted == 1024
    warnings = coordinator.warnings(engine)
    assert len([line for line in warnings if " 128" in line and " 512" in line]) == 1, warnings


@pytest.mark.parametrize(("kind", "removals"), [("vllm", 2), ("sglang", 1)])
def test_a_block_stored_twice_goes_when_its_engine_says(serve, request, kind, removals):
    engine = request.getfixturevalue(kind)()
    coordinator = serve(engine)
    body = fresh(engine, 1)
    stored = engine.stored_event(Stored([77], None, body["prompt"][:16]))
    engine.publish(0, stored, stored)
    for _ in range(removals):
        settle(coordinator, engine)
        assert coordinator.hits(body) == {(engine.id, 0): 16}
        engine.publish(0, engine.removed_event([77]))
    coordinator.wait_hits(body, {})


def test_a_sliding_window_group_does_not_remove_a_full_attention_block(serve, vllm):
    engine = vllm()
    coordinator = serve(engine)
    body = fresh(engine, 2)
    stored = Stored([1, 2], None, body["prompt"][:32])
    engine.publish(0, engine.stored_event(stored), engine.stored_event(stored, group=1, kind="sliding_window"))
    engine.publish(0, engine.removed_event([1, 2], group=1))
    settle(coordinator, engine)
    assert coordinator.hits(body) == {(engine.id, 0): 32}
    engine.publish(0, engine.removed_event([2]))
    coordinator.wait_hits(body, {(engine.id, 0): 16})


def test_one_rank_clearing_leaves_its_siblings_blocks(serve, vllm):
    engine = vllm(dp_size=4)
    coordinator = serve(engine)
    body = fresh(engine)
    for rank in (0, 3):
        engine.warm(rank, body["prompt"])
    coordinator.wait_hits(body, {(engine.id, 0): 64, (engine.id, 3): 64})
    engine.clear(0)
    coordinator.wait_hits(body, {(engine.id, 3): 64})


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("batches_missed", [0, 5])
def test_a_restart_drops_the_old_blocks_even_when_it_looks_like_a_gap(serve, vllm, replay, batches_missed):
    engine = vllm(replay=replay)
    # With health checks this rare, only the event stream can tell of the restart.
    coordinator = serve(engine, health={"interval_seconds": 60})
    old = fresh(engine)
    engine.warm(0, old["prompt"])
    coordinator.wait_hits(old, {(engine.id, 0): 64})
    engine.kill()
    engine.start().publishers[0].lose = batches_missed
    for _ in range(batches_missed):
        engine.warm(0, fresh(engine)["prompt"])
    engine.wait_subscribed()
    settle(coordinator, engine)
    assert coordinator.hits(old) == {}


@pytest.mark.parametrize(("kind", "version"), [("vllm", "0.23.0"), ("vllm", "0.35.0"), ("sglang", "0.5.19")])
def test_replay_restores_what_came_before_us_and_what_was_lost(serve, request, kind, version):
    engine = request.getfixturevalue(kind)(version=version, dp_size=2)
    early, *lost = (fresh(engine) for _ in range(4))
    engine.warm(1, early["prompt"])
    coordinator = serve(engine)
    coordinator.wait_hits(early, {(engine.id, 1): 64})
    engine.publishers[1].lose = 3
    for body in lost:
        engine.warm(1, body["prompt"])
    settle(coordinator, engine, 1)
    assert [coordinator.hits(body) for body in (early, *lost)] == [{(engine.id, 1): 64}] * 4


def test_a_gap_beyond_the_replay_buffer_predicts_nothing_false(serve, vllm):
    engine = vllm(buffer_steps=2)
    coordinator = serve(engine)
    gone = fresh(engine)
    engine.warm(0, gone["prompt"])
    coordinator.wait_hits(gone, {(engine.id, 0): 64})
    engine.publishers[0].lose = 4
    engine.clear(0)
    for _ in range(3):
        engine.warm(0, fresh(engine)["prompt"])
    settle(coordinator, engine)
    assert coordinator.hits(gone) == {}


def test_hits_return_under_a_hot_prefix_that_is_never_announced_again(serve, vllm):
    engine = vllm(buffer_steps=1)
    hot = fresh(engine, 8)["prompt"][:-1]
    engine.warm(0, hot)
    engine.warm(0, fresh(engine)["prompt"])
    coordinator = serve(engine)
    body = fresh(engine)
    body["prompt"] = hot + body["prompt"]
    assert coordinator.post(COMPLETIONS, body).reported == 128
    coordinator.wait_hits(body, {(engine.id, 0): 192})
    engine.clear(0)
    coordinator.wait_hits(body, {})


@pytest.mark.parametrize(
    ("options", "silent", "warning"),
    [({"events": False}, range(8), "no KV events"), ({"reachable_ranks": range(4)}, range(4, 8), "rank 7")],
)
def test_silent_ranks_are_served_and_named(serve, vllm, options, silent, warning):
    engine = vllm(dp_size=8, **options)
    coordinator = serve(engine, scheduler={"policy": "round_robin"})

    def named():
        for _ in range(16):
            assert coordinator.post(COMPLETIONS, fresh(engine)).status == 200
        samples = coordinator.samples("rank_stream_state", engine_instance=engine.id, state="silent")
        return {int(sample.labels["dp_rank"]) for sample in samples if sample.value} == set(silent)

    eventually(named, interval_seconds=0.5)
    eventually(lambda: [line for line in coordinator.warnings(engine) if warning in line])


def test_an_instance_without_events_gets_an_index_that_is_called_approximate(serve, vllm):
    engine = vllm(dp_size=4, events=False)
    coordinator = serve(engine, models=[model_of(engine, instances=[engine.config(kv_events={"enabled": False})])])
    for body in [fresh(engine, 16) for _ in range(3)]:
        first, second = coordinator.post(COMPLETIONS, body), coordinator.post(COMPLETIONS, body)
        assert (second.rank, second.reported) == (first.rank, 256)
    assert [c["approximate"] for c in coordinator.explain(body)["candidates"] if c["cached_tokens"]] == [True]


def test_hits_continue_when_events_change_shape(serve, sglang):
    engine = sglang(version="0.5.19")
    coordinator = serve(engine)
    body = fresh(engine, 6)
    for blocks, version, pairs in [(2, "0.5.19", False), (4, "0.5.21", False), (6, "0.5.21", True)]:
        engine.version, engine.token_pairs = version, pairs
        engine.warm(0, body["prompt"][: blocks * 16 + 1])
        coordinator.wait_hits(body, {(engine.id, 0): blocks * 16})


def test_garbled_events_are_counted_and_skipped(serve, vllm):
    engine = vllm()
    coordinator = serve(engine)
    before, beside = fresh(engine), fresh(engine, 1)
    engine.warm(0, before["prompt"])
    engine.publish(0, b"\xc1 not msgpack")
    good = engine.stored_event(Stored([5], None, beside["prompt"][:16]))
    engine.publish(0, {"type": "BlockStored", "block_hashes": "none"}, good)
    coordinator.wait_hits(beside, {(engine.id, 0): 16})
    assert coordinator.hits(before) == {(engine.id, 0): 64}
    eventually(lambda: coordinator.metric("events_total", engine_instance=engine.id, kind="garbled") == 2)


def test_blocks_that_the_engine_keeps_missing_are_dropped(serve, vllm):
    engine = vllm()
    coordinator = serve(engine)
    body = fresh(engine, 8)
    engine.warm(0, body["prompt"])
    coordinator.wait_hits(body, {(engine.id, 0): 128})
    engine.clear(0, announce=False)
    engine.prefix_caching = False
    assert coordinator.post(COMPLETIONS, body).reported == 0
    eventually(lambda: coordinator.post(COMPLETIONS, body).status == 200 and not coordinator.hits(body), 10, 0.1)
    eventually(lambda: coordinator.metric("drift_blocks_total", engine_instance=engine.id) >= 8)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_ranks_may_publish_on_several_hosts(serve, vllm):
    engine = vllm(version="0.23.0", dp_size=4, event_hosts=["127.0.0.1"] * 2 + ["127.0.0.2"] * 2)
    instance = engine.config()
    instance["kv_events"]["ranks"] = [{"first": 0, "last": 1}, {"first": 2, "last": 3, "host": "127.0.0.2"}]
    early = fresh(engine)
    engine.warm(3, early["prompt"])
    coordinator = serve(engine, models=[model_of(engine, instances=[instance])])
    coordinator.wait_hits(early, {(engine.id, 3): 64})
    for rank in range(4):
        settle(coordinator, engine, rank)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_http_events_and_the_bootstrap_host_work_over_ipv6(serve, sglang):
    prefill, decode = sglang(host="::1", role="prefill", dp_size=2), sglang(host="::1", role="decode")
    body = fresh(prefill)
    prefill.warm(1, body["prompt"][:32])
    coordinator = serve(prefill, decode)
    prefill.warm(1, body["prompt"])
    coordinator.wait_hits(body, {(prefill.id, 1): 64})
    assert coordinator.post(COMPLETIONS, body).rank == (f"[::1]:{prefill.port}", 1)
    assert decode.requests[0].transferred
