"""A real kv-conductor with a socket for every rank: its memory, and how long a front end waits for it."""

import asyncio
import itertools
import time
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from bench.scale.workload import MODEL, fleet_of
from coordinator.config.schema import Conductor, Scheduling
from coordinator.core.placement import Outcome, PlacementRequest, PromptKeys
from coordinator.demo.launch import Server, free_ports, local_url
from coordinator.ipc import conductor as m
from coordinator.ipc.channel import Channel
from coordinator.ipc.dial import dial

PROBE_SECONDS = 0.004
QUIET_SECONDS = 4.0


class FrontEnd:
    channel: Channel

    def __init__(self, prompts: list[bytes], block_size: int) -> None:
        keys = [PromptKeys("", block_size, len(hashes) // 8 * block_size + 1, hashes) for hashes in prompts]
        self._demands = itertools.cycle([PlacementRequest(MODEL, each.tokens, (each,)) for each in keys])
        self._tickets = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    def receive(self, message: Any) -> None:
        if isinstance(message, m.Placed | m.Refused):
            self._waiting.pop(message.ticket).set_result(message)

    async def place(self) -> float:
        ticket, began = next(self._tickets), time.perf_counter()
        answer = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self.channel.send(m.Place(ticket, next(self._demands)))
        assert isinstance(await answer, m.Placed)
        # No engine will serve it, and a served prompt without events would mark its rank as silent.
        self.channel.send(m.Release(ticket, Outcome(succeeded=False)))
        return time.perf_counter() - began

    async def report_waits(self, name: str, activity: Awaitable[object]) -> None:
        """Placements are sent at a steady pace, answered or not, so that a stall counts in full."""
        began, running, probes = time.perf_counter(), asyncio.ensure_future(activity), []
        while not running.done():
            probes.append(asyncio.create_task(self.place()))
            await asyncio.sleep(PROBE_SECONDS)
        await running
        p50, p99, worst = np.percentile(await asyncio.gather(*probes), [50, 99, 100]) * 1000
        seconds = time.perf_counter() - began
        print(f"placement, {name} ({seconds:.0f} s): p50 {p50:.2f} ms, p99 {p99:.2f} ms, worst {worst:.0f} ms")

    async def streams(self) -> list[m.StreamStatus]:
        return [rank.stream for rank in (await self.channel.call(m.GetStatus(0), m.Status, 60)).ranks]

    async def settled(self) -> None:
        """Returns when every stream is live and the counts of events stand still."""
        before = None
        while True:
            streams = await self.streams()
            stored = sum(stream.events["stored"] for stream in streams)
            if stored == before and all(stream.state == "live" for stream in streams):
                return
            before = stored
            await asyncio.sleep(0.5)

    async def placements_per_second(self, seconds: float = 3.0) -> float:
        deadline = time.perf_counter() + seconds

        async def client() -> int:
            count = 0
            while time.perf_counter() < deadline:
                await self.place()
                count += 1
            return count

        return sum(await asyncio.gather(*(client() for _ in range(32)))) / seconds


async def report_process(engines: Connection, block_size: int, flags: list[str]) -> None:
    sources, prompts = engines.recv()
    port, front_end = free_ports(), FrontEnd(prompts, block_size)

    async def storm() -> None:
        engines.send("storm")
        await asyncio.to_thread(engines.recv)
        await front_end.settled()

    with Server.module("coordinator.conductor", "--port", port, *flags) as server:
        url = local_url(port)
        server.wait_ready(f"{url}/health")
        front_end.channel = await dial(url, Conductor(), front_end.receive, lambda: None, front_end=True)
        front_end.channel.send(m.SetFleet(fleet_of(sources, block_size), Scheduling()))
        await front_end.streams()
        await front_end.report_waits(f"during a full replay of {len(sources)} ranks", front_end.settled())
        await front_end.report_waits("quiet", asyncio.sleep(QUIET_SECONDS))
        await front_end.report_waits("during a storm of events", storm())
        streams, process = await front_end.streams(), psutil.Process(server.process.pid)
        assert not any(stream.gaps or stream.events["unplaced"] or stream.events["garbled"] for stream in streams)
        blocks, resident = sum(stream.blocks["npu"] for stream in streams), process.memory_info().rss
        print(
            f"memory: the whole process holds {resident / 2**20:,.0f} MiB and {process.num_fds()} files for "
            f"{blocks:,} blocks: {resident / blocks:.0f} bytes a block (target: 200)"
        )
        print(f"placements a second, with their releases: {await front_end.placements_per_second():,.0f}")
