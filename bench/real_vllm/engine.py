"""Runs a real vLLM on this machine's CPU, on loopback and on free ports."""

import json
import signal
from collections.abc import Sequence
from typing import Self

from bench.real_vllm.install import install
from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server, free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32

_ENVIRONMENT = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class RealVllm:
    """Starts at once, so that several can load together. `with` waits until it is ready and ends it afterwards."""

    def __init__(
        self,
        *,
        dp_size: int = 1,
        dtype: str = "float32",
        threads: int = 1,
        block_size: int = BLOCK_SIZE,
        max_model_len: int = 4096,
        cache_bytes: int = 512 << 20,
        events: bool = True,
        prefix_caching: bool = True,
        report_cached_tokens: bool = True,
        arguments: Sequence[str] = (),
    ) -> None:
        port = free_ports()
        self.id = f"{LOOPBACK}:{port}"
        self.url = f"http://{self.id}"
        self.events_port = free_ports(dp_size)
        self.replay_port = free_ports(dp_size)
        flags: list[object] = [
            *("--host", LOOPBACK, "--port", port, "--dtype", dtype, "--enforce-eager"),
            *("--max-model-len", max_model_len, "--block-size", block_size, "--kv-cache-memory-bytes", cache_bytes),
            "--enable-prefix-caching" if prefix_caching else "--no-enable-prefix-caching",
        ]
        if dp_size > 1:
            flags += ["--data-parallel-size", dp_size, "--api-server-count", 1]
        if report_cached_tokens:
            flags.append("--enable-prompt-tokens-details")
        if events:
            settings = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                # vLLM binds only an address that contains `*` or `::`; this one keeps it on loopback.
                "endpoint": f"tcp://[::ffff:{LOOPBACK}]:{self.events_port}",
                "replay_endpoint": f"tcp://{LOOPBACK}:{self.replay_port}",
            }
            flags += ["--kv-events-config", json.dumps(settings)]
        environment = _ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
        self.server = Server(install(), "serve", MODEL, *flags, *arguments, env=environment)

    def kill(self) -> None:
        """`kill -9` of all its processes."""
        self.server.signal_group(signal.SIGKILL)

    def stop(self) -> None:
        self.server.stop()

    def __enter__(self) -> Self:
        self.server.wait_ready(f"{self.url}/health", timeout_seconds=900)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
