"""Stands between a rank's event socket and the conductor, and loses some of what passes."""

import random
from dataclasses import dataclass

import zmq
import zmq.asyncio

from coordinator.config.schema import LOOPBACK

LOSS_SHARE = 0.02
LONGEST_LOSS_BATCHES = 5


@dataclass
class EventCounts:
    passed: int = 0
    dropped: int = 0


async def relay_events(source_port: int, port: int, draw: random.Random, counts: EventCounts) -> None:
    """It outlives the engine, so to the conductor a restart shows only in the sequence numbers."""
    context = zmq.asyncio.Context.instance()
    with context.socket(zmq.SUB) as source, context.socket(zmq.PUB) as sink:
        source.linger = sink.linger = 0
        source.subscribe(b"")
        source.connect(f"tcp://{LOOPBACK}:{source_port}")
        sink.bind(f"tcp://{LOOPBACK}:{port}")
        while True:
            if draw.random() < LOSS_SHARE:
                for _ in range(draw.randint(1, LONGEST_LOSS_BATCHES)):
                    await source.recv_multipart()
                    counts.dropped += 1
            await sink.send_multipart(await source.recv_multipart())
            counts.passed += 1
