from pathlib import Path

import pytest

from coordinator.conductor.snapshot.file import SnapshotWriter, read_snapshot
from coordinator.core.placement import Outcome
from coordinator.ipc import conductor as m
from tests.conductor.rig import demand, engine_ids, instance, prompt, until, wire_removed, wire_stored

ONE, TWO, THREE = prompt(1, 5), prompt(2, 3), prompt(3, 2)
FORMAT_1 = Path(__file__).with_name("format-1.snapshot")
LAST_BATCH = b"\x92\x00\x90"
"""The batch at which the kept snapshot ends: no events, sequence number 5."""


async def join(conductors, engine, path, **fields):
    client = await conductors(path)
    await client.set_fleet(instance(sources=[engine.source], **fields))
    await until(client.states, ["live"])
    return client


async def write_history(conductors, engine, path):
    """Leaves a snapshot with a duplicate, a salt, a host copy and an anchor."""
    client = await join(conductors, engine, path)
    await engine.heard()
    await client.place(1, demand(THREE + TWO))
    client.channel.send(m.Release(1, Outcome(False)))
    engine.publish(wire_stored(ONE))
    engine.publish(wire_stored(ONE, 4))
    engine.publish(wire_stored(ONE, medium="CPU"))
    engine.publish(wire_stored(TWO, cache_salt="red"))
    engine.publish(wire_stored(THREE + TWO, 2))
    engine.publisher.publish_payload(LAST_BATCH)
    await until(lambda: getattr(client.service.ingest.by_rank["e", 0].position(), "seq", None), 5)
    await client.service.ingest.write_snapshot()
    await client.stop()
    await engine.heard(0)


async def check_history(client, engine):
    assert await client.cached(ONE) == {0: 5}
    assert (await client.cached(TWO, salt="red"), await client.cached(TWO)) == ({0: 3}, {})
    assert await client.cached(THREE + TWO) == {0: 5}
    await engine.heard()
    engine.publish(wire_removed(engine_ids(ONE)[4:]), wire_removed(engine_ids(THREE + TWO)[2:]))
    await until(lambda: client.cached(THREE), {})
    assert (await client.status())[0].stream.blocks == {"npu": 8, "cpu": 5, "disk": 0}


async def test_a_snapshot_reaches_further_back_than_the_replay_buffer(conductors, engines, tmp_path):
    engine, path = engines(buffer_steps=2), tmp_path / "index"
    await write_history(conductors, engine, path)
    engine.publish(wire_stored(prompt(7, 2)), wire_removed(engine_ids(prompt(7, 2))))
    await check_history(await join(conductors, engine, path), engine)
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


async def test_format_1_is_still_read(conductors, engines):
    engine = engines(buffer_steps=1)
    for _ in range(6):
        engine.publisher.publish_payload(LAST_BATCH)
    await check_history(await join(conductors, engine, FORMAT_1), engine)


@pytest.mark.parametrize("change", ["restart", "restart and catch up", "buffer moved on", "no replay", "other model"])
async def test_a_snapshot_that_replay_does_not_confirm_predicts_nothing(conductors, engines, tmp_path, change):
    engine, path = engines(buffer_steps=1, replay=change != "no replay"), tmp_path / "index"
    await write_history(conductors, engine, path)
    if change.startswith("restart"):
        engine.restart()
    for _ in range({"restart and catch up": 6, "buffer moved on": 1}.get(change, 0)):
        engine.publish()
    client = await join(conductors, engine, path, model="other" if change == "other model" else "m")
    assert (await client.status())[0].stream.blocks["npu"] == 0


async def test_an_unreachable_rank_predicts_nothing_and_stays_in_the_next_snapshot(conductors, engines, tmp_path):
    engine, path = engines(), tmp_path / "index"
    await write_history(conductors, engine, path)
    engine.close()
    before = read_snapshot(path)
    client = await conductors(path)
    await client.set_fleet(instance(sources=[engine.source]))
    path.unlink()
    await client.service.ingest.write_snapshot()
    assert await client.cached(ONE) == {}
    assert read_snapshot(path) == before != {}


def test_damage_anywhere_is_reported_and_yields_no_altered_rank(tmp_path, caplog):
    whole, intact, path = FORMAT_1.read_bytes(), read_snapshot(FORMAT_1), tmp_path / "index"
    for position in [*range(32), *range(32, len(whole), 7), len(whole) - 1]:
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :]):
            caplog.clear()
            path.write_bytes(damaged)
            assert read_snapshot(path) in ({}, intact)
            assert "damaged" in caplog.text


def test_an_unfinished_write_leaves_the_old_snapshot(tmp_path):
    (path := tmp_path / "index").write_bytes(FORMAT_1.read_bytes())
    writer = SnapshotWriter(path)
    assert read_snapshot(path) == read_snapshot(FORMAT_1)
    writer.abandon()
    assert list(tmp_path.iterdir()) == [path]


async def test_a_snapshot_that_cannot_be_written_is_only_a_warning(conductors, engines, tmp_path, caplog):
    (tmp_path / "file").touch()
    client = await join(conductors, engines(), tmp_path / "file" / "index")
    await client.service.ingest.write_snapshot()
    assert "could not write the snapshot" in caplog.text


def test_a_file_that_is_no_snapshot_is_set_aside_and_not_overwritten(tmp_path):
    (path := tmp_path / "fleet.yaml").write_text("models: []")
    for _ in range(2):
        SnapshotWriter(path).commit()
    assert (tmp_path / "fleet.yaml.old").read_text() == "models: []"
    assert path.read_bytes().startswith(b"KVCSNAP")
