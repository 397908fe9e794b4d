import asyncio

import pytest

from coordinator.conductor.server import fleet_union, port_mux
from coordinator.core.placement import Outcome, Placement
from coordinator.ipc import conductor as m
from tests.conductor.rig import Client, demand, instance, prompt, until, wire_stored

ONE = prompt(1, 5)


async def in_flight(client):
    return sum(rank.load.in_flight for rank in await client.status())


async def test_a_closed_link_releases_its_own_tickets_only(conductors):
    first = await conductors()
    await first.set_fleet(instance(sources=[None, None]))
    second = await Client.connect(first.url)
    await first.place(1, demand(ONE))
    await second.place(1, demand(ONE))
    for _ in range(2):
        second.channel.send(m.Announce(2, demand(ONE), Placement(("e", 1), "cold"), False))
    await second.sync()
    assert await in_flight(first) == 3
    second.channel.abort()
    await until(lambda: in_flight(first), 1)
    first.channel.send(m.Release(1, Outcome(True)))
    first.channel.send(m.Release(77, Outcome(True)))
    assert await in_flight(first) == 0


async def test_without_an_instance_a_request_is_refused(conductors):
    assert (await (await conductors()).place(1, demand(ONE))).refusal.cause == "no_instance"


async def test_notices_reach_the_other_front_ends(conductors):
    first = await conductors()
    second = await Client.connect(first.url)
    first.channel.send(m.KeyUsed("team"))
    await until(lambda: m.KeyUsed("team") in second.inbox)
    await first.sync()
    assert m.KeyUsed("team") not in first.inbox


async def test_an_instance_serves_if_any_supervisor_says_so(conductors):
    first = await conductors()
    second = await Client.connect(first.url)
    await first.set_fleet(instance(sources=[None], state="down"))
    await second.set_fleet(instance(sources=[None]))
    assert isinstance(await first.place(1, demand(ONE)), m.Placed)
    second.channel.abort()
    await until(lambda: first.service.fleet_sync.instances["e"].state, "down")
    assert isinstance(await first.place(2, demand(ONE)), m.Refused)


async def test_the_index_outlives_a_supervisors_restart_but_not_its_departure(conductors, engines, monkeypatch):
    engine = engines(replay=False)
    client = await conductors()
    supervisor = await Client.connect(client.url)
    await supervisor.set_fleet(instance(sources=[engine.source]))
    await engine.heard()
    engine.publish(wire_stored(ONE))
    await until(lambda: client.cached(ONE), {0: 5})
    supervisor.channel.abort()
    supervisor = await Client.connect(client.url)
    await supervisor.set_fleet()
    await supervisor.set_fleet(instance(sources=[None], state="down", block_size=16))
    await supervisor.set_fleet(instance(sources=[engine.source]))
    assert await client.cached(ONE) == {0: 5}
    monkeypatch.setattr(fleet_union, "GRACE_SECONDS", 0.0)
    supervisor.channel.abort()
    await until(client.status, [])


async def test_a_failure_in_one_message_spares_the_link(conductors, monkeypatch):
    client = await conductors()
    await client.set_fleet(instance(sources=[None]))
    with monkeypatch.context() as patch:
        patch.setattr(client.service.scheduler, "place", lambda *_: 1 / 0)
        assert isinstance(await client.place(1, demand(ONE)), m.Refused)
    assert isinstance(await client.place(2, demand(ONE)), m.Placed)


@pytest.mark.parametrize("key", [None, "wrong", "sécret"])
async def test_a_wrong_key_is_refused_with_the_reason(conductors, key):
    client = await conductors(api_key="secret")
    with pytest.raises(PermissionError, match="KV_CONDUCTOR_API_KEY"):
        await Client.connect(client.url, api_key=key)


@pytest.mark.parametrize(
    ("sent", "wait_seconds"),
    [
        (b"", 0.1),
        (m.MAGIC[:2], 0.1),
        (m.MAGIC, 0.1),
        (m.MAGIC + (1 << 20).to_bytes(4), 600),
        (m.MAGIC + b"\0\0\0\x07\x92\xa4Ping\x01", 600),
    ],
)
async def test_a_connection_that_does_not_greet_is_closed(conductors, monkeypatch, sent, wait_seconds):
    client = await conductors()
    monkeypatch.setattr(port_mux, "GREETING_SECONDS", wait_seconds)
    reader, writer = await asyncio.open_connection("127.0.0.1", client.port)
    writer.write(sent)
    assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()
    await client.sync()
