"""The processes under test: timed workers, and `serve` with two front ends."""

import asyncio
import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server, free_ports, local_url

MODEL = "chaos"
RANKS = 2


class Worker:
    def __init__(self, tokenizer: str, role: str) -> None:
        port = free_ports()
        self.id = f"{LOOPBACK}:{port}"
        self.role = role
        self.events_port, self.relayed_port, self._replay_port = (free_ports(RANKS) for _ in range(3))
        self._flags = (
            *("--backend", "timed", "--model", tokenizer, "--served-model-name", MODEL, "--role", role),
            *("--port", port, "--kv-events-port", self.events_port, "--kv-replay-port", self._replay_port),
            # A small cache and a short replay buffer, so that evictions and failed replays happen too.
            *("--dp-size", RANKS, "--block-size", 16, "--num-blocks", 1024, "--kv-replay-batches", 200),
            *("--token-rate", 100, "--drain-seconds", 0.1, "--kv-lease-seconds", 3),
        )
        self.start()

    def start(self) -> None:
        self.server = Server.module("engine_adapters.npu_worker", *self._flags)

    def stop(self) -> None:
        self.server.stop()

    def config(self) -> dict[str, Any]:
        events = {"endpoint": f"tcp://*:{self.relayed_port}", "replay_endpoint": f"tcp://*:{self._replay_port}"}
        return {"url": f"http://{self.id}", "role": self.role, "kv_events": events}


class Fleet(contextlib.ExitStack):
    def __init__(self, session: aiohttp.ClientSession) -> None:
        super().__init__()
        self._session = session
        self._port, self._admin_port = free_ports(), free_ports()
        self.url = local_url(self._port)
        self._admin_url = local_url(self._admin_port)
        self.workers: list[Worker] = []

    def start(self, tokenizer: str, roles: list[str], api_keys: Sequence[dict[str, Any]] = ()) -> None:
        for role in roles:
            self.workers.append(Worker(tokenizer, role))
            self.callback(self.workers[-1].stop)
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        config = {
            "listen": {"port": self._port, "processes": 2},
            "admin": {"port": self._admin_port},
            "conductor": {"snapshot_file": str(folder / "snapshot")},
            # Quicker than the defaults, so that more faults fit into a run.
            "health": {"interval_seconds": 0.25, "timeout_seconds": 1.5, "failures": 2, "breaker_seconds": 1},
            "api_keys": list(api_keys),
            "logging": {"requests": False},
            "models": [{"name": MODEL, "tokenizer": tokenizer, "instances": [w.config() for w in self.workers]}],
        }
        (folder / "fleet.yaml").write_text(yaml.safe_dump(config))
        self.serve = self.enter_context(Server.module("coordinator", "serve", "--config", folder / "fleet.yaml"))

    def conductor(self) -> psutil.Process | None:
        for child in psutil.Process(self.serve.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "coordinator.conductor" in child.cmdline():
                    return child
        return None

    async def wait_for_workers(self) -> None:
        """Until each answers, and `serve` has it in service."""
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                for url in [f"{self._admin_url}/readyz", *(f"http://{worker.id}/health" for worker in self.workers)]:
                    (await self._session.get(url, raise_for_status=True)).release()
                async with self._session.get(f"{self._admin_url}/instances") as reply:
                    states = [instance["state"] for instance in (await reply.json())["instances"]]
                if states == ["serving"] * len(self.workers):
                    return
            await asyncio.sleep(0.2)

    async def wait_for_conductor(self) -> None:
        while True:
            async with self._session.post(f"{self._admin_url}/explain", json={"model": MODEL, "prompt": "Hi"}) as reply:
                if (await reply.json()).get("reason") in ("cold", "cache_hit", "load"):
                    return
            await asyncio.sleep(0.2)

    async def usage(self, name: str = "usage_tokens") -> dict[tuple[str, str], float]:
        """By team and kind."""
        async with self._session.get(f"{self._admin_url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        samples = (
            sample for family in families if family.name == f"kv_coordinator_{name}" for sample in family.samples
        )
        return {(sample.labels["key"], sample.labels["kind"]): sample.value for sample in samples}

    async def metrics(self, url: str | None = None) -> dict[str, float]:
        """Each name's samples, summed. By default those of `serve`."""
        async with self._session.get(f"{url or self._admin_url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        totals: dict[str, float] = {}
        for sample in (sample for family in families for sample in family.samples):
            name = sample.name.removeprefix("kv_coordinator_")
            totals[name] = totals.get(name, 0.0) + sample.value
        return totals
