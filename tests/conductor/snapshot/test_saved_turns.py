"""Conversations that are known by content are kept in the snapshot, after its ranks."""

import pytest

from coordinator.conductor.snapshot import file
from coordinator.conductor.snapshot.file import read_snapshot
from coordinator.core.placement import Outcome, PlacementRequest
from coordinator.ipc import conductor as m
from coordinator.routing.content import read_content
from engine_adapters.apis import APIS
from tests.conductor.rig import B, prompt, until, wire_stored
from tests.conductor.snapshot.test_snapshots import FORMAT_1, join


def chat(*texts, salt="red"):
    content = read_content(APIS["chat"], {"messages": [{"role": "user", "content": text} for text in texts]})
    return PlacementRequest("m", 20 * len(texts), (), "chat", salt=salt, content=content)


async def cached_tokens(client, request):
    return (await client.channel.call(m.Explain(0, request), m.Explained, 30)).placement.cached_tokens


@pytest.fixture
async def saved(conductors, engines, tmp_path):
    """An engine, and the snapshot of a conductor that sent it one turn with no ids."""
    engine, path = engines(), tmp_path / "index"
    client = await join(conductors, engine, path)
    await engine.heard()
    await client.place(1, chat("Hello"))
    engine.publish(wire_stored(prompt(1, 5), cache_salt="red"))
    await until(lambda: client.cached(prompt(1, 5), salt="red"), {0: 5})
    # The rank does not change between the two snapshots.
    await client.service.ingest.write_snapshot()
    client.channel.send(m.Release(1, Outcome(True, 0, 1, 5 * B + 1)))
    await client.sync()
    await client.service.ingest.write_snapshot()
    await client.stop()
    await engine.heard(0)
    return engine, path


async def test_a_conversation_is_found_after_each_restart_while_its_rank_holds_it(conductors, saved):
    engine, path = saved
    for _ in range(2):
        client = await join(conductors, engine, path)
        await until(lambda client=client: cached_tokens(client, chat("Hello", "More")), 5 * B)
        assert await cached_tokens(client, chat("Hello", "More", salt="blue")) == 0
        path.unlink()
        await client.service.ingest.write_snapshot()
        await client.stop()
    engine.restart()
    assert await cached_tokens(await join(conductors, engine, path), chat("Hello", "More")) == 0


async def test_damage_or_a_later_format_among_the_turns_costs_no_rank(saved, caplog, monkeypatch):
    _, path = saved
    whole, turns = path.read_bytes(), []
    ranks = read_snapshot(path, turns)
    assert len(ranks) == len(turns) == 1
    for position in range(whole.index(b"KVCTURN") + 1, len(whole) - 16, 5):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :]):
            caplog.clear()
            path.write_bytes(damaged)
            turns.clear()
            assert (read_snapshot(path, turns), turns) == (ranks, [])
            assert "damaged" in caplog.text
    path.write_bytes(whole)
    monkeypatch.setattr(file, "TURNS_FORMAT", 0)
    assert (read_snapshot(path, turns), turns) == (ranks, [])
    assert "has format 1" in caplog.text


def test_a_snapshot_with_no_turns_opens_with_no_warning(caplog):
    turns = []
    assert read_snapshot(FORMAT_1, turns) and not turns
    assert "damaged" not in caplog.text
