"""Timed workers behind `serve` with two front ends, with a key for each team or with none."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from bench import peers
from bench.ttft.scaled import MODEL, write_model
from coordinator.demo.launch import Server, free_ports, local_url

RANKS = 4
MAX_RUNNING = 8
PREFILL_BASE_SECONDS = 0.02
TOKEN_SECONDS = 0.001
STEP_SECONDS = 0.02
SHARES = {"flood": 1, "light": 1, "three": 3, "one": 1}


def prefill_seconds(tokens: int) -> float:
    return PREFILL_BASE_SECONDS + TOKEN_SECONDS * tokens


@contextlib.contextmanager
def serving(with_keys: bool) -> Iterator[str]:
    """Gives the inference port's URL. A team's key is its name."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(folder)
        flags = (
            *("--model", folder, "--served-model-name", MODEL, "--block-size", 16, "--num-blocks", 4096),
            *("--max-num-seqs", MAX_RUNNING, "--max-num-batched-tokens", 512, "--decode-step-seconds", STEP_SECONDS),
            *("--prefill-base-seconds", PREFILL_BASE_SECONDS, "--prefill-token-seconds", TOKEN_SECONDS),
            *("--prefill-attention-seconds", 0),
        )
        engines = stack.enter_context(peers.engines([(RANKS, flags)]))
        # Taken for vLLM, a worker is not asked for its limit on running sequences, which must then be learnt.
        instances = [{"url": engine.url, "engine": "vllm", "version": "0.32.0"} for engine in engines]
        port, admin_port = free_ports(), free_ports()
        config = {
            "listen": {"port": port, "processes": 2},
            "admin": {"port": admin_port},
            "logging": {"requests": False},
            "api_keys": [{"name": name, "key": name, "share": share} for name, share in SHARES.items() if with_keys],
            "models": [{"name": MODEL, "tokenizer": str(folder), "instances": instances}],
        }
        (folder / "fleet.yaml").write_text(yaml.safe_dump(config))
        server = stack.enter_context(Server.module("coordinator", "serve", "--config", folder / "fleet.yaml"))
        server.wait_ready(f"{local_url(admin_port)}/readyz")
        yield local_url(port)
