"""The loopback ports that stand for one linked worker. Each connection to one becomes a stream of its link."""

import asyncio
import itertools
from functools import partial

from coordinator.config.schema import LOOPBACK, InstanceConfig, KvEvents, RankRange
from engine_adapters.npu_worker.link.frames import Open, Register, Service
from engine_adapters.npu_worker.link.tunnel import Stream, Tunnel

ID_PREFIX = "link-"
_BACKLOG = 4096


class LinkPorts:
    """Listens on loopback for one linked worker, and forwards each connection through its link."""

    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._stream_ids = itertools.count()
        self._servers: list[asyncio.Server] = []

    async def open(self, worker: Register, with_events: bool) -> InstanceConfig:
        """Every address is set, so that none is left to discovery, where the worker would name it."""
        url = f"http://{LOOPBACK}:{await self._listen('http', 0)}"
        ranks = []
        for rank in range(worker.event_ranks if with_events else 0):
            # The rank is added back to these ports.
            port = await self._listen("events", rank) - rank
            replay_port = await self._listen("replay", rank) - rank if worker.replay else None
            ranks.append(RankRange(first=rank, last=rank, host=LOOPBACK, port=port, replay_port=replay_port))
        return InstanceConfig(
            url=url,
            id=ID_PREFIX + worker.name,
            engine="npu_worker",
            dp_size=len(ranks) or None,
            kv_events=KvEvents(enabled=bool(ranks), ranks=tuple(ranks)),
            api_key=worker.api_key,
        )

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def _listen(self, service: Service, rank: int) -> int:
        accept = partial(self._accept, service, rank)
        server = await asyncio.get_running_loop().create_server(accept, LOOPBACK, 0, backlog=_BACKLOG)
        self._servers.append(server)
        port: int = server.sockets[0].getsockname()[1]
        return port

    def _accept(self, service: Service, rank: int) -> Stream:
        stream = self._tunnel.add(next(self._stream_ids))
        if stream.id in self._tunnel.streams:
            self._tunnel.send(Open(stream.id, service, rank))
        return stream
