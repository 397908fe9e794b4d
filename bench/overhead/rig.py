"""Four engines that compute nothing, a router in front of them, and a meter on the router's processes."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from bench import envoy, peers
from coordinator.demo.launch import Server, free_ports, local_url, start_coordinator

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "bench"
ENGINES = 4
BLOCK_SIZE = 16
OURS = "kv-coordinator"
BASELINE = "baseline"
PEER_FLAGS = {"dynamo:kv": ("--tokenizer", "fastokens")}


@dataclass
class Router:
    """A running router, with meters on its processes."""

    server: Server
    url: str
    admin_url: str | None
    gateway: Server | None = None

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.server.process.pid)
        gateway = [psutil.Process(self.gateway.process.pid)] if self.gateway else []
        return [parent, *parent.children(recursive=True), *gateway]

    def cpu_seconds(self) -> dict[str, float]:
        """User plus system time, by role."""
        seconds = dict.fromkeys(map(_role, self.processes()), 0.0)
        for process in self.processes():
            seconds[_role(process)] += _cpu_seconds(process.pid)
        return seconds

    def memory_bytes(self) -> dict[str, int]:
        """Resident, by role."""
        sizes = dict.fromkeys(map(_role, self.processes()), 0)
        for process in self.processes():
            sizes[_role(process)] += process.memory_info().rss
        return sizes


def _cpu_seconds(pid: int) -> float:
    """From the clock that clock_getcpuclockid names on Linux. The times in /proc have steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def _role(process: psutil.Process) -> str:
    roles = {"coordinator.proxy": "front end", "coordinator.conductor": "conductor", "coordinator": "supervisor"}
    roles |= {"coordinator.ext_proc": "front end", envoy.CONFIG_FLAG: "Envoy"}
    return next((roles[word] for word in process.cmdline() if word in roles), "router")


@cache
def tokenizer_folder() -> str:
    return snapshot_download(TOKENIZER, allow_patterns=["config.json", "generation_config.json", "tokenizer*.json"])


@contextlib.contextmanager
def model_folder(template: Path | None) -> Iterator[str]:
    """The tokenizer's files, with this chat template in place of their own."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(tokenizer_folder(), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
        if template is not None:
            shutil.copy(template, Path(folder) / "chat_template.jinja")
        yield folder


def engines(
    *flags: object, count: int = ENGINES, for_dynamo: bool = False
) -> contextlib.AbstractContextManager[list[peers.Engine]]:
    common = ("--model", tokenizer_folder(), "--served-model-name", MODEL, "--block-size", BLOCK_SIZE)
    return peers.engines([(count, [*common, *flags])], for_dynamo)


@contextlib.contextmanager
def router(name: str, fleet: list[peers.Engine], *our_flags: object, checkout: Path | None = None) -> Iterator[Router]:
    """`checkout` is the source tree that BASELINE runs."""
    port = free_ports(2)
    flags = ["--engine", *(engine.url for engine in fleet), *our_flags]
    if name == envoy.PICKER:
        with _picker(port, fleet, flags) as running:
            yield running
        return
    if name == OURS:
        server = start_coordinator(port, port + 1, *flags)
    elif name == BASELINE and checkout:
        imports = {"PYTHONPATH": str(checkout.resolve()), "PYTHONSAFEPATH": "1"}
        server = Server.module("coordinator", "serve", "--port", port, "--admin-port", port + 1, *flags, env=imports)
        server.wait_ready(f"{local_url(port + 1)}/readyz")
    else:
        server = peers.launch(name, port, fleet, MODEL, BLOCK_SIZE, PEER_FLAGS.get(name, ()))
    with server:
        peers.wait_until_serving(port, MODEL)
        yield Router(server, local_url(port), local_url(port + 1) if name in (OURS, BASELINE) else None)


@contextlib.contextmanager
def _picker(port: int, fleet: list[peers.Engine], flags: list[object]) -> Iterator[Router]:
    picker_port, admin_port = free_ports(), free_ports()
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "picker.yaml").write_text(f"picker: {{port: {picker_port}}}")
        with (
            start_coordinator(free_ports(), admin_port, "--config", config, *flags) as server,
            envoy.launch(envoy.settings(port, picker_port, [engine.port for engine in fleet])) as gateway,
        ):
            peers.wait_until_serving(port, MODEL)
            yield Router(server, local_url(port), local_url(admin_port), gateway)
