"""The routers that are compared, and the settings of each."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from bench import peers
from bench.ttft import scaled
from bench.ttft.workloads import Workload
from coordinator.config.schema import Scheduling
from coordinator.demo.launch import Server, free_ports, start_coordinator

OURS = "kv-coordinator"
OUR_SETTINGS: dict[str, dict[str, object]] = {
    OURS: {},
    f"{OURS}:no-slices": {"slice_prefill": False},
    f"{OURS}:no-queue": {"slice_prefill": False, "hold_requests": False},
}
PEERS = {
    "dynamo:tuned": "dynamo:kv",
    "dynamo:default": "dynamo:kv",
    "vllm-router:cache_aware": "vllm-router:cache_aware",
    "vllm-router:kv_aware": "vllm-router:kv_aware",
    "smg:cache_aware": "smg:cache_aware",
}
NAMES = (*OUR_SETTINGS, *PEERS)


def split(router: str) -> tuple[str, list[str]]:
    """One of NAMES, and the flags after it. These replace a peer's chosen flags, to try others."""
    name, *flags = shlex.split(router) or [""]
    if name not in NAMES:
        raise ValueError(f"{name!r} is not one of {', '.join(NAMES)}")
    return name, flags


def peer_flags(name: str, workload: Workload, speed: float) -> list[str]:
    """The best that we found. Times follow the clock, as far as the flag allows."""
    if name == "dynamo:tuned":
        return (
            "--router-kv-overlap-score-credit 8 --no-router-track-active-blocks --router-queue-threshold 0 "
            f"--router-queue-policy wspt --router-predicted-ttl-secs {30 / speed:g}"
        ).split()
    if name == "smg:cache_aware":
        return ["--load-monitor-interval", "1"]
    return []


def takes_ids(router: str) -> bool:
    """Given text, vllm-router has every engine tokenize every prompt, which swamps sped-up workers. smg needs text."""
    return peers.package_of(router) != "smg"


def launch(
    router: str, port: int, fleet: Sequence[peers.Engine], workload: Workload, speed: float, folder: Path
) -> Server:
    name, flags = split(router)
    if name in PEERS:
        flags = flags or peer_flags(name, workload, speed)
        return peers.launch(PEERS[name], port, fleet, scaled.MODEL, scaled.BLOCK_WORDS, flags)
    config = folder / "kv-coordinator.yaml"
    scheduler = {"max_queue_seconds": Scheduling().max_queue_seconds / speed, **OUR_SETTINGS[name]}
    config.write_text(json.dumps({"scheduler": scheduler}))
    return start_coordinator(port, free_ports(), "--config", config, *flags, "--engine", *(each.url for each in fleet))
