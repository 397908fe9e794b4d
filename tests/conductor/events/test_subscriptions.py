"""The index as it follows publishers over real ZMQ sockets."""

import socket
from functools import partial

import msgspec
import pytest
import zmq
import zmq.asyncio

from coordinator.conductor.events import subscription, time_slicer
from coordinator.core.fleet import EventSource
from coordinator.core.placement import Outcome, Placement
from coordinator.demo.launch import free_ports
from coordinator.ipc import conductor as m
from tests.conductor.rig import demand, engine_ids, instance, prompt, until, wire_removed, wire_stored

ONE, TWO, THREE = prompt(1, 5), prompt(2, 3), prompt(3, 2)


async def follow(conductors, *ranks, **fields):
    client = await conductors()
    await client.set_fleet(instance(sources=[rank.source for rank in ranks], **fields))
    await until(client.states, ["live"] * len(ranks))
    for rank in ranks:
        await rank.heard()
    return client


async def serve(client, ticket, tokens, **fields):
    placed = await client.place(ticket, demand(tokens, **fields))
    client.channel.send(m.Release(ticket, Outcome(True)))
    return placed.placement


async def test_sixteen_ranks_are_told_apart_and_a_clear_affects_one(conductors, engines):
    ranks = [engines() for _ in range(16)]
    client = await follow(conductors, *ranks)
    for number in (0, 3, 15):
        ranks[number].publish(wire_stored(ONE))
    await until(lambda: client.cached(ONE), {0: 5, 3: 5, 15: 5})
    ranks[0].publish({"type": "AllBlocksCleared"})
    await until(lambda: client.cached(ONE), {3: 5, 15: 5})


async def test_a_late_join_replays_what_it_missed(conductors, engines):
    engine = engines()
    engine.publish(wire_stored(ONE))
    engine.publish(wire_removed(engine_ids(ONE)[-1:]))
    client = await follow(conductors, engine)
    assert await client.cached(ONE) == {0: 4}
    assert (await client.status())[0].stream.replay_works


async def test_three_lost_batches_are_replayed_once_each(conductors, engines):
    engine = engines()
    client = await follow(conductors, engine)
    engine.publish(wire_stored(THREE))
    await until(lambda: client.cached(THREE), {0: 2})
    engine.publisher.lose = 3
    for blocks in (1, 2, 3, 4, 5):
        engine.publish(wire_stored(ONE[: 4 * blocks], blocks - 1))
    await until(lambda: client.cached(ONE), {0: 5})
    engine.publish(wire_removed(engine_ids(ONE)[1:]))
    await until(lambda: client.cached(ONE), {0: 1})
    stream = (await client.status())[0].stream
    assert (stream.gaps, stream.restarts, stream.events["stored"], stream.blocks["npu"]) == (1, 0, 7, 3)


async def test_a_lost_last_batch_is_fetched_when_a_served_prompt_has_no_events(conductors, engines):
    engine = engines()
    client = await follow(conductors, engine)
    engine.publisher.lose = 1
    engine.publish(wire_stored(ONE))
    await serve(client, 1, ONE)

    async def blocks():
        return (await client.status())[0].stream.blocks["npu"]

    await until(blocks, 5)


@pytest.mark.parametrize("replay", [True, False])
async def test_a_gap_that_cannot_be_filled_leaves_nothing_false(conductors, engines, replay):
    engine = engines(replay=replay, buffer_steps=1)
    client = await follow(conductors, engine)
    engine.publish(wire_stored(ONE))
    await until(lambda: client.cached(ONE), {0: 5})
    engine.publisher.lose = 1
    engine.publish(wire_removed(engine_ids(ONE)))
    engine.publish(wire_stored(TWO))
    await until(lambda: client.cached(TWO), {0: 3})
    assert await client.cached(ONE) == {}


async def test_hits_return_under_a_hot_prefix_that_left_the_buffer(conductors, engines):
    engine = engines(buffer_steps=1)
    engine.publish(wire_stored(ONE))
    engine.publish(wire_stored(ONE + THREE, 5))
    client = await follow(conductors, engine)
    assert await client.cached(ONE) == {}
    await serve(client, 1, ONE + TWO)
    engine.publish(wire_stored(ONE + TWO, 5))
    await until(lambda: client.cached(ONE + TWO), {0: 8})


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("batches", [0, 1, 2, 5])
async def test_a_restart_drops_the_blocks_whatever_the_new_sequence_looks_like(conductors, engines, replay, batches):
    engine = engines(replay=replay)
    client = await follow(conductors, engine)
    engine.publish(wire_stored(ONE))
    await until(lambda: client.cached(ONE), {0: 5})
    engine.restart()
    for _ in range(batches):
        engine.publish(wire_stored(THREE))
    await engine.heard()
    await until(client.states, ["live"])
    assert await client.cached(ONE) == {}
    engine.publish(wire_stored(TWO))
    await until(lambda: client.cached(TWO), {0: 3})
    assert await client.cached(ONE) == {}
    assert (await client.status())[0].stream.restarts == (replay or not batches)
    assert await client.cached(THREE) == ({0: 2} if replay and batches else {})


async def test_a_cut_connection_hides_the_blocks_until_replay_confirms_them(conductors, engines):
    engine = engines(buffer_steps=1)
    client = await follow(conductors, engine)
    engine.publish(wire_stored(ONE))
    engine.publish(wire_stored(TWO))
    await until(lambda: client.cached(TWO), {0: 3})
    buffer = engine.publisher.buffer
    engine.close()
    await until(lambda: client.cached(ONE), {})
    engine.start()
    engine.publisher.buffer = buffer
    await until(lambda: client.cached(ONE), {0: 5})


@pytest.mark.parametrize(("replay", "left"), [(True, {0: 5}), (False, {})])
async def test_news_of_a_restart_is_checked_by_replay_or_believed(conductors, engines, replay, left):
    engine = engines(replay=replay)
    client = await follow(conductors, engine, started=1.0)
    engine.publish(wire_stored(ONE))
    await until(lambda: client.cached(ONE), {0: 5})
    await client.set_fleet(instance(sources=[engine.source], started=2.0))
    await until(client.states, ["live"])
    assert await client.cached(ONE) == left


async def test_a_replay_port_that_never_answers_does_not_block_live_events(conductors, engines, monkeypatch, caplog):
    monkeypatch.setattr(subscription, "REPLAY_SECONDS", 0.1)
    engine = engines(replay=False)
    with socket.create_server(("127.0.0.1", free_ports())) as mute:
        engine.source = EventSource(engine.source.endpoint, f"tcp://127.0.0.1:{mute.getsockname()[1]}")
        client = await follow(conductors, engine)
        engine.publish(wire_stored(ONE))
        await until(lambda: client.cached(ONE), {0: 5})
    assert (await client.status())[0].stream.replay_works is False
    assert "e rank 0: no replay" in caplog.text


async def test_the_events_block_size_reaches_the_front_ends(conductors, engines):
    engine = engines()
    client = await follow(conductors, engine, block_size=128)
    assert client.layouts() == {"m": [("", 128)]}
    tokens = prompt(1, 2, 512)
    engine.publish(wire_stored(tokens, size=512))
    await until(client.layouts, {"m": [("", 512)]})
    assert await client.cached(tokens, 512) == {0: 2}


async def test_hits_continue_across_shapes_and_garbage(conductors, engines):
    engine = engines()
    client = await follow(conductors, engine)
    ids = engine_ids(ONE)
    engine.publish(["BlockStored", ids[:2], None, ONE[:8], 4, None])
    engine.publisher.publish_payload(b"\xc1 not msgpack")
    engine.publish({"type": "BlockStored", "block_hashes": "wrong"}, wire_stored(ONE[:12], 2))
    engine.publish(wire_stored(ONE, 3, token_ids=[[token, token + 1] for token in ONE[12:]]))
    await until(lambda: client.cached(ONE), {0: 5})
    assert (await client.status())[0].stream.events["garbled"] == 2


async def test_silent_ranks_are_served_named_and_approximated(conductors, engines, caplog):
    talking, mute, absent = engines(), engines(), engines()
    absent.close()
    client = await conductors()
    await client.set_fleet(instance(sources=[talking.source, mute.source, absent.source]), policy="round_robin")
    await until(client.states, ["live", "live", "connecting"])
    await talking.heard()
    homes = {}
    for ticket in range(9):
        homes[ticket] = (await serve(client, ticket, prompt(ticket, 3))).rank[1]
        if homes[ticket] == 0:
            talking.publish(wire_stored(prompt(ticket, 3)))
    await until(client.states, ["live", "silent", "silent"])
    await until(lambda: "e rank 1 is silent" in caplog.text and "e rank 2 is silent" in caplog.text)
    assert "rank 0 is silent" not in caplog.text
    assert all(text in caplog.text for text in ("--kv-events-config", mute.source.endpoint, absent.source.endpoint))
    for ticket, home in homes.items():
        assert await client.cached(prompt(ticket, 3)) == {home: 3}
    mute.publish(wire_stored(prompt(50, 1)))
    await until(client.states, ["live", "live", "silent"])


async def test_resync_rebuilds_from_the_buffer(conductors, engines):
    engine = engines(buffer_steps=1)
    client = await follow(conductors, engine)
    engine.publish(wire_stored(ONE))
    engine.publish(wire_stored(TWO))
    await until(lambda: client.cached(TWO), {0: 3})
    assert (await client.channel.call(m.Resync(0, ("e", 0)), m.Done, 30)).error is None
    await until(lambda: client.cached(TWO), {0: 3})
    assert await client.cached(ONE) == {}
    assert (await client.channel.call(m.Resync(0, ("e", 9)), m.Done, 30)).error == "there is no e rank 9"


async def test_ipv6(conductors, engines):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    engine = engines(host="[::1]")
    engine.publish(wire_stored(ONE))
    assert await (await follow(conductors, engine)).cached(ONE) == {0: 5}


async def test_an_engine_that_connects_out_is_listened_for(conductors):
    endpoint = f"tcp://127.0.0.1:{free_ports()}"
    client = await conductors()
    await client.set_fleet(instance(sources=[EventSource(endpoint, bind=True)]))

    async def announced(publisher, tokens):
        # An engine that is back at once can reach the socket of its past life, which closes with its messages unread.
        await publisher.send_multipart([b"", bytes(8), msgspec.msgpack.encode([0.0, [wire_stored(tokens)]])])
        return await client.cached(tokens)

    for tokens in (ONE, TWO):
        with zmq.asyncio.Context.instance().socket(zmq.XPUB) as publisher:
            publisher.linger = 0
            publisher.connect(endpoint)
            await until(partial(announced, publisher, tokens), {0: len(tokens) // 4})
            assert (await client.status())[0].stream.blocks["npu"] == len(tokens) // 4
        await until(client.states, ["connecting"])


async def test_a_port_that_is_not_a_publisher_is_reported(conductors, engines):
    client = await conductors()
    await client.set_fleet(instance(sources=[EventSource(engines().source.replay_endpoint)]))

    async def problem():
        return (await client.status())[0].stream.problem

    await until(problem, "what listens there is not a ZMQ publisher")


async def test_a_departed_instance_gives_back_its_subscription(conductors, engines):
    engine = engines()
    client = await follow(conductors, engine)
    engine.publish(wire_stored(ONE))
    await until(lambda: client.cached(ONE), {0: 5})
    await client.set_fleet(instance(sources=[engine.source], state="down"))
    engine.publish(wire_stored(TWO))
    await client.set_fleet(instance(sources=[engine.source]))
    await until(lambda: client.cached(TWO), {0: 3})
    assert (await client.status())[0].stream.events["stored"] == 8
    await client.set_fleet()
    await engine.heard(0)
    assert not client.service.index.tree.roots


async def decoding(conductors, engine):
    """A rank whose one request has had its first token, and the events of its prompt."""
    client = await follow(conductors, engine)
    await client.place(1, demand(ONE, streamed=True))
    client.channel.send(m.PrefillDone(1))
    await client.sync()
    engine.publish(wire_stored(ONE), wire_stored(THREE))
    await until(lambda: client.cached(THREE), {0: 2})
    return client


async def postpone_for_good(client, engine, monkeypatch):
    """Publishes TWO, and returns once the conductor has put it off."""
    monkeypatch.setattr(time_slicer, "POSTPONE_SECONDS", 3600)
    engine.publish(wire_stored(TWO))
    await until(lambda: bool(client.service.ingest.shared.slicer._postponed))


async def test_the_events_of_a_rank_that_only_decodes_arrive_by_themselves(conductors, engines):
    client = await decoding(conductors, engine := engines())
    engine.publish(wire_stored(TWO))
    await until(lambda: client.cached(TWO), {0: 3})


@pytest.mark.parametrize(
    "news",
    [
        m.Release(1, Outcome(True)),
        m.Place(2, demand(prompt(4, 2))),
        m.Announce(2, demand(prompt(4, 2)), Placement(("e", 0), "no_conductor"), False),
    ],
    ids=["end", "start", "placed by a front end"],
)
async def test_they_wait_no_longer_once_a_request_ends_or_starts_there(conductors, engines, monkeypatch, news):
    client = await decoding(conductors, engine := engines())
    await postpone_for_good(client, engine, monkeypatch)
    assert await client.cached(TWO) == {}
    client.channel.send(news)
    await until(lambda: client.cached(TWO), {0: 3})


async def test_the_end_of_a_split_request_brings_its_decode_ranks_events(conductors, engines, monkeypatch):
    client, engine = await conductors(), engines()
    prefill, decode = instance("p", sources=[None], role="prefill"), instance(sources=[engine.source], role="decode")
    await client.set_fleet(prefill, decode)
    await until(client.states, ["off", "live"])
    await engine.heard()
    await client.place(1, demand(ONE))
    await postpone_for_good(client, engine, monkeypatch)
    client.channel.send(m.Release(1, Outcome(True)))
    await until(lambda: len(client.service.index.ranks["e", 0].cache.device), 3)
