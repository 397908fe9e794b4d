"""Runs servers on this machine for the demo, the benchmarks and the tests."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import httpx

from coordinator.config.schema import LOOPBACK
from engine_adapters.child_imports import import_environment

_handed_out: set[int] = set()


def free_ports(count: int = 1) -> int:
    """The first of `count` consecutive free ports, below the range that the kernel gives to outgoing connections."""
    for _ in range(1000):
        first = random.SystemRandom().randrange(10_000, 32_000 - count)
        ports = range(first, first + count)
        if _handed_out.isdisjoint(ports) and all(map(is_free, ports)):
            _handed_out.update(ports)
            return first
    raise OSError(f"found no {count} consecutive free ports")


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def local_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


class Server:
    """A program in a process group of its own, with its output kept in a temporary file."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        descriptor, name = tempfile.mkstemp(prefix="kv-coordinator-", suffix=".log")
        self._log = Path(name)
        self._last_output: str | None = None
        with os.fdopen(descriptor, "wb") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )

    @classmethod
    def module(cls, name: str, *arguments: object, env: Mapping[str, str] | None = None) -> Self:
        """One of our own programs: `coordinator`, `coordinator.conductor` or `engine_adapters.npu_worker`."""
        return cls(sys.executable, "-m", name, *arguments, env={**import_environment(), **(env or {})})

    def output(self) -> str:
        return self._log.read_text(errors="replace") if self._last_output is None else self._last_output

    def wait_ready(self, url: str, timeout_seconds: float = 120.0) -> Self:
        """Returns when `url` answers 200. If it never does, the program is stopped."""
        try:
            return self._poll(url, time.monotonic() + timeout_seconds)
        except BaseException:
            self.stop()
            raise

    def _poll(self, url: str, deadline: float) -> Self:
        with httpx.Client(timeout=5, trust_env=False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.HTTPError):
                    if client.get(url).status_code == 200:
                        return self
                time.sleep(0.1)
        raise RuntimeError(f"{url} did not become ready; {' '.join(self.command)} wrote:\n{self.output()[-4000:]}")

    def signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self, grace_seconds: float = 10.0) -> None:
        if self._last_output is not None:
            return
        self.signal_group(signal.SIGCONT)
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_seconds)
        self.signal_group(signal.SIGKILL)
        self.process.wait()
        self._last_output = self.output()
        self._log.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def start_worker(port: int, *flags: object, timeout_seconds: float = 120.0) -> Server:
    """A ready `npu-worker`, with its events on free ports unless the flags name some."""
    ports = ("--port", port, "--kv-events-port", 0, "--kv-replay-port", 0)
    worker = Server.module("engine_adapters.npu_worker", *ports, *flags)
    return worker.wait_ready(f"{local_url(port)}/health", timeout_seconds)


def start_coordinator(port: int, admin_port: int, *flags: object) -> Server:
    """A ready `kv-coordinator serve`."""
    coordinator = Server.module("coordinator", "serve", "--port", port, "--admin-port", admin_port, *flags)
    return coordinator.wait_ready(f"{local_url(admin_port)}/readyz")
