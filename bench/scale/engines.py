"""A process that holds every rank's event and replay sockets, and sends batches that it made beforehand."""

from itertools import zip_longest
from multiprocessing.connection import Connection

import zmq

from bench.scale.workload import History, payload_of, sample_prompts, tokens_of
from coordinator.conductor.events.sockets import new_context
from coordinator.core.blocks import block_hashes
from coordinator.core.fleet import EventSource
from coordinator.process.file_limit import raise_file_limit
from engine_adapters.events import END_OF_REPLAY

STORM_SHARE = 0.15
"""Of each rank's cache. It also brings the dictionaries to the size that they keep under churn."""


def run_engines(parent: Connection, ranks: int, blocks_per_rank: int, block_size: int) -> None:
    raise_file_limit()
    histories = [History(number, blocks_per_rank) for number in range(ranks)]
    buffers = [[payload_of(step, block_size) for step in each.steps(blocks_per_rank)] for each in histories]
    storm_blocks = int(blocks_per_rank * STORM_SHARE)
    prompts = [block_hashes(tokens_of(ids, block_size), block_size) for ids in sample_prompts(histories, 4000)]
    storms = [[payload_of(step, block_size) for step in each.steps(storm_blocks)] for each in histories]
    context, poller = new_context(), zmq.Poller()
    context.setsockopt(zmq.SNDHWM, 100_000)
    publishers = [context.socket(zmq.PUB) for _ in range(ranks)]
    routers = {context.socket(zmq.ROUTER): buffer for buffer in buffers}
    sources = []
    for publisher, router in zip(publishers, routers, strict=True):
        ports = [socket.bind_to_random_port("tcp://127.0.0.1") for socket in (publisher, router)]
        sources.append(EventSource(*(f"tcp://127.0.0.1:{port}" for port in ports)))  # type: ignore[arg-type]
        poller.register(router, zmq.POLLIN)
    parent.send((sources, prompts))
    poller.register(parent.fileno(), zmq.POLLIN)
    while True:
        for ready, _ in poller.poll():
            if ready in routers:
                peer, _, start = ready.recv_multipart()
                for seq in range(int.from_bytes(start), len(routers[ready])):
                    ready.send_multipart([peer, b"", seq.to_bytes(8), routers[ready][seq]])
                ready.send_multipart([peer, b"", END_OF_REPLAY.to_bytes(8), b""])
                continue
            parent.recv()
            for payloads in zip_longest(*storms):
                for publisher, buffer, payload in zip(publishers, buffers, payloads, strict=True):
                    if payload is not None:
                        publisher.send_multipart([b"", len(buffer).to_bytes(8), payload])
                        buffer.append(payload)
            parent.send(None)
