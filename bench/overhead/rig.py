"""Four engines that compute nothing, a router in front of them, and a meter on the router's processes."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from bench import peers
from coordinator.demo.launch import Server, free_ports, local_url, start_coordinator, start_worker

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "bench"
ENGINES = 4
BLOCK_SIZE = 16
OURS = "kv-coordinator"


@dataclass
class Router:
    server: Server
    url: str
    admin_url: str | None

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.server.process.pid)
        return [parent, *parent.children(recursive=True)]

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
    return next((roles[word] for word in process.cmdline() if word in roles), "router")


@contextlib.contextmanager
def engines(*flags: object, count: int = ENGINES) -> Iterator[list[peers.Engine]]:
    port, events, replay = free_ports(count), free_ports(count), free_ports(count)
    common = ("--backend", "timed", "--model", TOKENIZER, "--served-model-name", MODEL, "--block-size", BLOCK_SIZE)
    ports = ("--instances", count, "--kv-events-port", events, "--kv-replay-port", replay)
    with start_worker(port, *common, *ports, *flags):
        yield [peers.Engine(port + each, events + each, replay + each) for each in range(count)]


@contextlib.contextmanager
def router(name: str, fleet: list[peers.Engine], *our_flags: object) -> Iterator[Router]:
    port = free_ports(2)
    if name == OURS:
        urls = [word for engine in fleet for word in ("--engine", engine.url)]
        server = start_coordinator(port, port + 1, *urls, *our_flags)
    else:
        server = peers.launch(name, port, fleet, MODEL, BLOCK_SIZE)
    with server:
        yield Router(server, local_url(port), local_url(port + 1) if name == OURS else None)
