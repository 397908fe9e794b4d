"""The routers that are compared, and the settings of each."""

import contextlib
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import envoy, peers
from bench.ttft import chats, scaled
from bench.ttft.results import Plan
from coordinator.config.schema import Scheduling
from coordinator.demo.launch import Server, free_ports, local_url, start_coordinator

OURS = "kv-coordinator"
NO_SLICES = f"{OURS}:no-slices"
NO_QUEUE = f"{OURS}:no-queue"
PEERS = {
    "dynamo:tuned": "dynamo:kv",
    "dynamo:default": "dynamo:kv",
    "vllm-router:cache_aware": "vllm-router:cache_aware",
    "vllm-router:kv_aware": "vllm-router:kv_aware",
    "smg:cache_aware": "smg:cache_aware",
}
NAMES = (OURS, NO_SLICES, NO_QUEUE, envoy.PICKER, *PEERS)

# Where a peer does best with another value than the one in `peer_flags`.
DYNAMO_CREDITS = {
    **dict.fromkeys(("light", "other-speeds", "agent-real-outputs"), 4),
    **dict.fromkeys(("agents-128", "agents-256", "agents-512", "agents-256-real-outputs"), 4),
    **dict.fromkeys(("real-outputs", "shared-steps"), 8),
}
CACHE_THRESHOLDS = {"conversation": 0.5, "synthetic": 0.5, "light": 0.7}


def split(router: str) -> tuple[str, list[str]]:
    """One of NAMES, and the flags after it. These replace a peer's chosen flags, to try others."""
    name, *flags = shlex.split(router) or [""]
    if name not in NAMES:
        raise ValueError(f"{name!r} is not one of {', '.join(NAMES)}")
    return name, flags


def peer_flags(name: str, workload: str, speed: float) -> list[str]:
    """The best that we found for the workload. Times follow the clock, as far as the flag allows."""
    flags = {
        "dynamo:tuned": (
            f"--router-kv-overlap-score-credit {DYNAMO_CREDITS.get(workload, 6)} --no-router-track-active-blocks "
            "--router-decode-active-request-weight 1 --router-queue-threshold 0 --router-queue-policy wspt "
            f"--router-predicted-ttl-secs {30 / speed:g}"
        ),
        "vllm-router:cache_aware": f"--cache-threshold {CACHE_THRESHOLDS.get(workload, 0.3)}",
        "smg:cache_aware": "--load-monitor-interval 1",
    }
    return flags.get(name, "").split()


def takes_ids(router: str) -> bool:
    """Given text, vllm-router has every engine tokenize every prompt, which swamps sped-up workers. smg needs text."""
    return peers.package_of(router) != "smg"


@contextlib.contextmanager
def launch(plan: Plan, port: int, fleet: Sequence[peers.Engine], folder: Path) -> Iterator[list[Server]]:
    """Runs the router's programs. `folder` is for their files."""
    name, flags = split(plan.router)
    servers: list[Server] = []
    try:
        if name in PEERS:
            flags = flags or peer_flags(name, plan.workload, plan.speed)
            servers.append(peers.launch(PEERS[name], port, fleet, scaled.MODEL, scaled.BLOCK_WORDS, flags))
        else:
            scheduler = {"max_queue_seconds": Scheduling().max_queue_seconds / plan.speed}
            settings = {
                "scheduler": scheduler if name in (OURS, envoy.PICKER) else scheduler | {"slice_prefill": False}
            }
            if name == NO_QUEUE:
                url = local_url(conductor_port := free_ports())
                conductor = Server.module("bench.ttft.conductor_without_queue", "--port", conductor_port)
                servers.append(conductor.wait_ready(f"{url}/health"))
                settings["conductor"] = {"urls": [url]}
            if name == envoy.PICKER:
                settings["picker"] = {"port": (picker_port := free_ports())}
                servers.append(envoy.launch(envoy.settings(port, picker_port, [engine.port for engine in fleet])))
                port = free_ports()
            (folder / "settings.yaml").write_text(json.dumps(settings))
            flags += ["--config", str(folder / "settings.yaml"), "--engine", *(engine.url for engine in fleet)]
            flags += chats.coordinator_flags(plan.chats, folder)
            servers.append(start_coordinator(port, free_ports(), *flags))
        yield servers
    finally:
        for server in reversed(servers):
            server.stop(grace_seconds=1)
