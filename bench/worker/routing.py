"""Multi-turn chats on real workers behind the coordinator: its default policy against round robin."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

import httpx
import yaml

from bench.real_engines.install import MODEL
from bench.worker.client import real_worker
from coordinator.demo.conversations import Turn, converse
from coordinator.demo.launch import free_ports, local_url, start_coordinator

WORKERS = 3
USERS = 4
LOG_LINES = 30


def run(threads: int) -> bool:
    ports = [free_ports() for _ in range(WORKERS)]
    with ExitStack() as stack:
        for port in ports:
            stack.enter_context(real_worker(port, threads))
        urls = [local_url(port) for port in ports]
        results = {policy: _chat(policy, urls) for policy in ("predicted_latency", "round_robin")}
    print(f"\nTime to first token, {USERS} chats, one turn at a time, {WORKERS} workers, first turns included")
    means = {}
    for policy, turns in results.items():
        seconds = [turn.first_token_seconds for turn in turns]
        means[policy] = mean(seconds)
        share = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
        print(f"  {policy:<18} mean {means[policy]:.3f} s, median {median(seconds):.3f} s, cached share {share:.2f}")
    print(f"  the mean is {means['predicted_latency'] / means['round_robin']:.2f} times round robin's")
    return means["predicted_latency"] < means["round_robin"]


def _chat(policy: str, urls: list[str]) -> list[Turn]:
    for url in urls:
        if not httpx.post(f"{url}/reset_prefix_cache", trust_env=False).json()["success"]:
            raise RuntimeError(f"{url} kept its cache")
    config = {"scheduler": {"policy": policy}, "models": [{"name": MODEL, "instances": [{"url": url} for url in urls]}]}
    port = free_ports(2)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fleet.yaml")
        path.write_text(yaml.safe_dump(config))
        with start_coordinator(port, port + 1, "--config", path):
            return converse(local_url(port), MODEL, USERS, LOG_LINES, on_turn=lambda: None)
