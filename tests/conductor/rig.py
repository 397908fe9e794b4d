"""Small builders that the conductor's tests share."""

import asyncio
import time

from xxhash import xxh3_64_intdigest

from coordinator.config.schema import Conductor, Scheduling
from coordinator.core.blocks import block_hashes
from coordinator.core.fleet import EventSource, Instance, Rank
from coordinator.core.placement import PlacementRequest, PromptKeys
from coordinator.demo.launch import free_ports
from coordinator.ipc import conductor as m
from coordinator.ipc.dial import dial
from engine_adapters.events import Stored
from tests.support.publisher import Publisher

B = 4


def prompt(seed, blocks, size=B):
    return list(range(1000 * seed, 1000 * seed + blocks * size))


def engine_ids(tokens, size=B, scope=""):
    return [xxh3_64_intdigest(repr((scope, tokens[:end])).encode()) for end in range(size, len(tokens) + 1, size)]


def stored(tokens, first=0, size=B, scope="", **fields):
    """The event for the prompt's blocks from `first` on."""
    ids = engine_ids(tokens, size, scope)
    return Stored(
        ids[first:], ids[first - 1] if first else None, tokens[first * size : len(ids) * size], size, **fields
    )


def wire_stored(tokens, first=0, size=B, **fields):
    event = stored(tokens, first, size)
    head = {"type": "BlockStored", "block_hashes": event.hashes, "parent_block_hash": event.parent}
    return head | {"token_ids": event.tokens, "block_size": size} | fields


def wire_removed(ids, **fields):
    return {"type": "BlockRemoved", "block_hashes": ids} | fields


def demand(tokens, size=B, **fields):
    """One more token follows, so that every block can hit."""
    keys = PromptKeys("", size, len(tokens) + 1, block_hashes(tokens, size))
    return PlacementRequest("m", len(tokens) + 1, (keys,), **fields)


def instance(name="e", ranks=1, sources=None, **fields):
    sources = sources or [EventSource("tcp://127.0.0.1:1")] * ranks
    fields = {"model": "m", "block_size": B} | fields
    return Instance(id=name, url=f"http://{name}", ranks=tuple(Rank(n, n, s) for n, s in enumerate(sources)), **fields)


def matched(index, tokens, rank=("e", 0), size=B, tier="device", **fields):
    asked = demand(tokens, size, **fields)
    steps = getattr(index.match(asked, asked.keys[0]), tier)
    return next((blocks for blocks, mask in steps if mask >> index.slot(rank) & 1), 0)


async def until(probe, expected=True, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        value = probe()
        value = await value if asyncio.iscoroutine(value) else value
        if value == expected or time.monotonic() > deadline:
            assert value == expected
            return
        await asyncio.sleep(0.02)


class Engine:
    """One rank's publisher, which can restart on the same ports."""

    def __init__(self, replay=True, buffer_steps=1000, host="127.0.0.1"):
        port = free_ports(2)
        self.source = EventSource(f"tcp://{host}:{port}", f"tcp://{host}:{port + 1}" if replay else None)
        self._buffer_steps = buffer_steps
        self.start()

    def start(self):
        endpoints = (self.source.endpoint, self.source.replay_endpoint)
        self.publisher = Publisher(0, *endpoints, buffer_steps=self._buffer_steps, topic_in_replay=True)

    def restart(self):
        self.close()
        self.start()

    def close(self):
        self.publisher.close()

    def publish(self, *events):
        self.publisher.publish(list(events))

    async def heard(self, subscribers=1):
        await until(lambda: self.publisher.subscribers, subscribers)


class Client:
    """A supervisor and a front end in one."""

    @classmethod
    async def connect(cls, url, **settings):
        self = cls()
        self.inbox = []
        self.channel = await dial(url, Conductor(**settings), self.inbox.append, lambda: None, front_end=True)
        return self

    async def set_fleet(self, *instances, **scheduling):
        self.channel.send(m.SetFleet(list(instances), Scheduling(**scheduling)))
        await self.sync()

    async def sync(self):
        await self.channel.call(m.Ping(0), m.Done, 30)

    async def cached(self, tokens, size=B, **fields):
        """Blocks by rank, for the ranks that have any."""
        explained = await self.channel.call(m.Explain(0, demand(tokens, size, **fields)), m.Explained, 30)
        candidates = explained.placement.candidates if explained.placement else ()
        return {each.dp_rank: each.cached_tokens // size for each in candidates if each.cached_tokens}

    async def place(self, ticket, asked):
        self.channel.send(m.Place(ticket, asked))
        await self.sync()
        return next(each for each in reversed(self.inbox) if getattr(each, "ticket", None) == ticket)

    async def status(self):
        return (await self.channel.call(m.GetStatus(0), m.Status, 30)).ranks

    async def states(self):
        return [rank.stream.state for rank in await self.status()]

    def layouts(self):
        return next(each.models for each in reversed(self.inbox) if isinstance(each, m.Layouts))
