"""Fuzzes the frames of a link."""

import random
from types import SimpleNamespace

import msgspec
import pytest

from coordinator.config.schema import Scheduling
from coordinator.core.placement import Outcome, Placement
from coordinator.ipc import conductor as m
from coordinator.ipc.channel import Channel
from tests.conductor.rig import Client, demand, instance, prompt, until

ASKED = demand(prompt(1, 3), salt="é")
MESSAGES = [
    m.SetFleet([instance(sources=[None, None])], Scheduling()),
    m.Place(1, ASKED),
    m.PrefillDone(1),
    m.Announce(2, ASKED, Placement(("e", 1), "cold"), False),
    m.Explain(3, ASKED),
    m.Release(1, Outcome(True, 4, 9)),
    m.GetStatus(4),
]


def framed(payload):
    return len(payload).to_bytes(4) + payload


WIRE = b"".join(framed(msgspec.msgpack.encode(message)) for message in MESSAGES)


def deliver(*pieces):
    received, aborts = [], []
    transport = SimpleNamespace(abort=lambda: aborts.append(1), is_closing=lambda: bool(aborts))
    channel = Channel(m.to_conductor, received.append)
    channel.connection_made(transport)
    for piece in pieces:
        channel.data_received(piece)
    return received, bool(aborts)


async def test_every_split_gives_the_same_messages():
    for position in range(len(WIRE)):
        assert deliver(WIRE[:position], WIRE[position:]) == (MESSAGES, False)
    assert deliver(*(WIRE[n : n + 1] for n in range(len(WIRE)))) == (MESSAGES, False)


async def test_damage_closes_the_link_without_raising_and_spares_earlier_messages():
    rng, closed = random.Random(0), 0
    for _ in range(1500):
        damaged, position = bytearray(WIRE), rng.randrange(len(WIRE))
        damaged[position : position + rng.randint(0, 3)] = rng.randbytes(rng.randint(0, 3))
        received, aborted = deliver(WIRE, bytes(damaged))
        assert received[: len(MESSAGES)] == MESSAGES
        closed += aborted
    assert closed > 500


@pytest.mark.parametrize("nest", [b"\x91", b"\x81\x00"])
async def test_deep_nesting_closes_the_link(nest):
    assert deliver(framed(b"\x93\xa4Ping\x01" + nest * 200_000 + b"\x00")) == ([], True)


async def test_a_service_that_is_fed_damaged_messages_serves_on(conductors):
    rng, client = random.Random(1), await conductors()
    await client.set_fleet(*MESSAGES[0].instances)
    noisy = await Client.connect(client.url)
    for _ in range(3000):
        payload = bytearray(msgspec.msgpack.encode(rng.choice(MESSAGES[1:])))
        payload[rng.randrange(len(payload))] = rng.choice([0, 1, 0x7F, 0xC0, 0xFF, rng.randrange(256)])
        try:
            noisy.channel.send(m.to_conductor.decode(payload))
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
    await noisy.sync()
    noisy.channel.close()

    async def open_requests():
        return sum(rank.load.in_flight + rank.load.queued for rank in await client.status())

    await until(open_requests, 0)
    assert isinstance(await client.place(1, ASKED), m.Placed)
