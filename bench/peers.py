"""Installs and launches the routers that we compare against, each from PyPI in an environment of its own."""

import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server, free_ports

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
VERSIONS = {"vllm-router": "0.1.17", "smg": "1.13.0"}
PEERS = ("vllm-router:cache_aware", "vllm-router:kv_aware", "smg:cache_aware")


class Engine(NamedTuple):
    """A single-rank engine on this machine."""

    port: int
    events_port: int
    replay_port: int

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"


def install(package: str) -> Path:
    """The package's command, installed on first use."""
    folder = TOOLS / f"{package}-{VERSIONS[package]}"
    command = folder / "bin" / package
    if not command.exists():
        print(f"installing {package} {VERSIONS[package]} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", f"{package}=={VERSIONS[package]}"], check=True)
    return command


def launch(peer: str, port: int, engines: Sequence[Engine], model: str, block_size: int) -> Server:
    """Starts one of PEERS in front of running engines. It may answer 503 for a moment after this returns."""
    package, policy = peer.split(":")
    command: list[object] = [install(package), *(["launch"] if package == "smg" else []), "--policy", policy]
    command += ["--host", LOOPBACK, "--port", port, "--prometheus-host", LOOPBACK, "--prometheus-port", free_ports()]
    command += ["--log-level", "error", "--worker-startup-check-interval", 1]
    if policy == "kv_aware":
        command += ["--kv-event-model", model, "--kv-event-block-size", block_size]
        for engine in engines:
            command += ["--kv-event-source", f"{engine.url}=tcp://{LOOPBACK}:{engine.events_port}"]
            command += ["--kv-event-replay-source", f"{engine.url}=tcp://{LOOPBACK}:{engine.replay_port}"]
    server = Server(*command, "--worker-urls", *(engine.url for engine in engines))
    try:
        return server.wait_ready(f"http://{LOOPBACK}:{port}/{'readiness' if package == 'smg' else 'health'}")
    except BaseException:
        server.stop()
        raise
