"""Installs and launches the routers that we compare against, each from PyPI in an environment of its own."""

import contextlib
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx

from bench import namespace
from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server, free_ports, local_url

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
VERSIONS = {"vllm-router": "0.1.17", "smg": "1.13.0", "dynamo": "1.6.1"}
WORKER = "engine_adapters.npu_worker"
_DYNAMO_NEEDS = "msgspec pyzmq uvloop aiohttp typing-extensions prometheus-client pyyaml zstandard psutil packaging"


class Engine(NamedTuple):
    """A single-rank engine on this machine."""

    port: int
    events_port: int
    replay_port: int
    dynamo_folder: str | None = None
    """Where it has registered itself, if it is a Dynamo worker."""

    @property
    def url(self) -> str:
        return local_url(self.port)


def package_of(router: str) -> str:
    return router.partition(":")[0]


def site_packages(package: str) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(_folder(package))}))


def install(package: str) -> Path:
    """The folder with the package's programs, installed on first use."""
    folder, version = _folder(package), VERSIONS[package]
    if not any(site_packages(package).glob(f"*{package.replace('-', '_')}-{version}.dist-info")):
        print(f"installing {package} {version} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        steps = [[f"{package}=={version}"]]
        if package == "dynamo":
            # Its front end needs few of its dependencies, and one of the others has no wheel for many machines.
            steps = [[f"ai-dynamo-runtime=={version}", *_DYNAMO_NEEDS.split()], ["--no-deps", f"ai-dynamo=={version}"]]
        for step in steps:
            subprocess.run([folder / "bin" / "pip", "install", "--quiet", *step], check=True)
    return folder / "bin"


@contextlib.contextmanager
def engines(
    groups: Sequence[tuple[int, Sequence[object]]], for_dynamo: bool = False, module: str = WORKER
) -> Iterator[list[Engine]]:
    """Timed workers with empty caches. Each group is a count and its flags, and shares one process."""
    started = []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory()) if for_dynamo else None
        for count, flags in groups:
            port, events, replay = free_ports(count), free_ports(count), free_ports(count)
            words = ["--backend", "timed", "--instances", count, "--port", port, "--drain-seconds", 0, *flags]
            words += ["--kv-events-port", events, "--kv-replay-port", replay]
            if folder:
                worker = Server.module("bench.dynamo_worker", *words, env=_dynamo_environment(folder))
            else:
                worker = Server.module(module, *words)
            stack.callback(worker.stop, grace_seconds=1)
            for each in range(count):
                worker.wait_ready(f"{local_url(port + each)}/health")
                started.append(Engine(port + each, events + each, replay + each, folder))
        yield started


def launch(
    peer: str, port: int, fleet: Sequence[Engine], model: str, block_size: int, flags: Sequence[object] = ()
) -> Server:
    """Starts `package:policy` in front of running engines. It may refuse requests for a moment after this returns."""
    package, policy = peer.split(":")
    programs = install(package)
    if package == "dynamo":
        namespace.require()
        assert fleet[0].dynamo_folder, "these engines are not Dynamo workers"
        command: list[object] = [programs / "python", "-m", "dynamo.frontend", "--discovery-backend", "file"]
        command += ["--http-host", LOOPBACK, "--http-port", port, "--router-mode", policy]
        command += ["--router-min-initial-workers", len(fleet), *flags]
        return Server(*command, env=_dynamo_environment(fleet[0].dynamo_folder)).wait_ready(f"{local_url(port)}/health")
    command = [programs / package, *(["launch"] if package == "smg" else []), "--policy", policy, *flags]
    command += ["--host", LOOPBACK, "--port", port, "--prometheus-host", LOOPBACK, "--prometheus-port", free_ports()]
    command += ["--log-level", "error", "--worker-startup-check-interval", 1]
    if policy == "kv_aware":
        command += ["--kv-event-model", model, "--kv-event-block-size", block_size]
        for engine in fleet:
            command += ["--kv-event-source", f"{engine.url}=tcp://{LOOPBACK}:{engine.events_port}"]
            command += ["--kv-event-replay-source", f"{engine.url}=tcp://{LOOPBACK}:{engine.replay_port}"]
    server = Server(*command, "--worker-urls", *(engine.url for engine in fleet))
    return server.wait_ready(f"{local_url(port)}/{'readiness' if package == 'smg' else 'health'}")


def wait_until_serving(port: int, model: str) -> None:
    probe = {"model": model, "prompt": "aaa", "max_tokens": 1}
    with httpx.Client(timeout=60, trust_env=False) as client:
        for _ in range(300):
            if (reply := client.post(f"{local_url(port)}/v1/completions", json=probe)).is_success:
                return
            time.sleep(0.2)
    raise RuntimeError(f"the router answers {reply.status_code}: {reply.text}")


def _folder(package: str) -> Path:
    return TOOLS / f"{'ai-dynamo' if package == 'dynamo' else package}-{VERSIONS[package]}"


def _dynamo_environment(folder: str) -> dict[str, str]:
    """Discovery through files, so that it needs neither etcd nor NATS."""
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    return {"DYN_FILE_KV": folder, "DYN_LOG": "error", **dict.fromkeys(hosts, LOOPBACK)}
