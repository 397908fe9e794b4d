"""A coordinator in front of old engines that can each be killed, and new ones that it does not know yet."""

import asyncio
import contextlib
import json
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench import peers
from bench.ttft import scaled
from bench.ttft.workloads import RANKS
from coordinator.config.schema import LOOPBACK, Scheduling
from coordinator.demo.launch import Server, free_ports, local_url, start_coordinator, start_worker
from coordinator.simulate.engine import RankSpec

GONE_CHECK_SECONDS = 0.25


class Fleet:
    """What an operator's rollout script would do."""

    def __init__(self, old: Sequence[tuple[int, Server]], new: Sequence[peers.Engine]) -> None:
        """`old` has the port and the process of each engine."""
        self.port, self.admin_port = free_ports(), free_ports()
        self.admin_url = local_url(self.admin_port)
        self.replaced = 0
        self._old = old
        self._new = new

    async def replace(self, http: httpx.AsyncClient, number: int, drain_seconds: float) -> None:
        port, process = self._old[number]
        path = f"/instances/{LOOPBACK}:{port}"
        (await http.post("/instances", json={"url": self._new[number].url})).raise_for_status()
        (await http.delete(path, params={"over_seconds": drain_seconds})).raise_for_status()
        await asyncio.sleep(drain_seconds)
        while (await http.get(path)).status_code != 404:
            await asyncio.sleep(GONE_CHECK_SECONDS)
        process.signal_group(signal.SIGKILL)
        self.replaced += 1

    async def totals(self, http: httpx.AsyncClient) -> Counter[str]:
        """The coordinator's counters, by their short names."""
        totals: Counter[str] = Counter()
        lines = (await http.get("/metrics")).raise_for_status().text.splitlines()
        for family in text_string_to_metric_families("\n".join(line for line in lines if "_total" in line)):
            totals[family.name.removeprefix("kv_coordinator_")] += sum(each.value for each in family.samples)
        return totals


@contextlib.contextmanager
def running_fleet(spec: RankSpec, folder: Path, speed: float) -> Iterator[Fleet]:
    """`folder` holds the model."""
    ((_, flags),) = scaled.engine_groups([spec], folder, speed)
    settings = folder / "settings.yaml"
    settings.write_text(json.dumps({"scheduler": {"max_queue_seconds": Scheduling().max_queue_seconds / speed}}))
    with contextlib.ExitStack() as stack:
        ports = [free_ports() for _ in range(RANKS)]
        old = [
            stack.enter_context(start_worker(port, "--backend", "timed", "--drain-seconds", 0, *flags))
            for port in ports
        ]
        fleet = Fleet(list(zip(ports, old, strict=True)), stack.enter_context(peers.engines([(RANKS, flags)])))
        engines = map(local_url, ports)
        stack.enter_context(start_coordinator(fleet.port, fleet.admin_port, "--config", settings, "--engine", *engines))
        peers.wait_until_serving(fleet.port, scaled.MODEL)
        yield fleet
