"""Runs real vLLM and SGLang servers on this machine's CPU, on loopback and on free ports."""

import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.real_engines.install import (
    MODEL,
    SGLANG_VERSION,
    VLLM_VERSION,
    install_model,
    install_reasoning_model,
    install_sglang,
    install_vllm,
)
from coordinator.config.schema import LOOPBACK
from coordinator.demo.launch import Server, free_ports

Role = Literal["mixed", "prefill", "decode"]

COMPLETIONS, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
GENERATE = "/generate"
BLOCK_SIZE = 32
STEP_TOKENS = 512
"""The most prompt tokens in one step of an engine. On a CPU they take longer than a GPU's usual 8,192."""
KV_BYTES_PER_TOKEN = 30 * 3 * 64 * 2 * 4
"""Layers, KV heads, head size, key and value, float32."""

HTTP = httpx.Client(timeout=600, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}


def read_metric(url: str, name: str, **labels: str) -> float:
    """The sum of the samples that have this name and these labels."""
    families = text_string_to_metric_families(HTTP.get(f"{url}/metrics", follow_redirects=True).text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


class RealEngine:
    """A server that starts at once, so that several can load together. `with` waits until it is ready, then ends it."""

    name: ClassVar[str]
    version: ClassVar[str]
    routes: ClassVar[tuple[str, ...]]
    unpinned_routes: ClassVar[tuple[str, ...]] = ()
    """Where this release ignores the rank that a request asks for."""
    server: Server

    def __init__(self, dp_size: int, role: Role, cache_tokens: int) -> None:
        self.dp_size = dp_size
        self.role = role
        self.cache_tokens = cache_tokens
        self.port = free_ports()
        self.id = f"{LOOPBACK}:{self.port}"
        self.url = f"http://{self.id}"
        self.events_port = free_ports(dp_size)
        self.replay_port = free_ports(dp_size)

    def computed_tokens(self, rank: int | None = None) -> int:
        """By its own counters, the prompt tokens that it has computed: neither found in its cache nor received."""
        raise NotImplementedError

    def finished_requests(self) -> int:
        """By its own counters, the requests that it has finished."""
        raise NotImplementedError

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


class RealVllm(RealEngine):
    """vLLM, with NixlConnector if it has a role."""

    name = "vllm"
    version = VLLM_VERSION
    routes = (COMPLETIONS, CHAT, MESSAGES, RESPONSES)
    unpinned_routes = (RESPONSES,)

    def __init__(
        self,
        *,
        dp_size: int = 1,
        role: Role = "mixed",
        cache_tokens: int = 8192,
        threads: int = 1,
        events: bool = True,
        prefix_caching: bool = True,
        report_cached_tokens: bool = True,
        arguments: Sequence[str] = (),
        model: Path | None = None,
        dev_mode: bool = False,
        parsers: bool = False,
    ) -> None:
        super().__init__(dp_size, role, cache_tokens)
        flags: list[object] = [
            *("--served-model-name", MODEL, "--host", LOOPBACK, "--port", self.port),
            *("--dtype", "float32", "--enforce-eager", "--block-size", BLOCK_SIZE),
            *("--max-model-len", cache_tokens // 2, "--kv-cache-memory-bytes", cache_tokens * KV_BYTES_PER_TOKEN),
            *("--max-num-batched-tokens", STEP_TOKENS, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            "--enable-prefix-caching" if prefix_caching else "--no-enable-prefix-caching",
        ]
        environment = _ENVIRONMENT | {
            "OMP_NUM_THREADS": str(threads),
            "VLLM_HOST_IP": LOOPBACK,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_SERVER_DEV_MODE": str(int(dev_mode)),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        if dp_size > 1:
            flags += ["--data-parallel-size", dp_size, "--api-server-count", 1]
        if report_cached_tokens:
            flags.append("--enable-prompt-tokens-details")
        if parsers:
            flags += ["--reasoning-parser", "qwen3"]
            model = install_reasoning_model()
        if events:
            settings = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                # vLLM binds only an address that contains `*` or `::`; this one keeps it on loopback.
                "endpoint": f"tcp://[::ffff:{LOOPBACK}]:{self.events_port}",
                "replay_endpoint": f"tcp://{LOOPBACK}:{self.replay_port}",
            }
            flags += ["--kv-events-config", json.dumps(settings)]
        if role != "mixed":
            transfer = {
                "kv_connector": "NixlConnector",
                "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
                "kv_buffer_device": "cpu",
                "kv_connector_extra_config": {"num_threads": 0},
            }
            flags += ["--kv-transfer-config", json.dumps(transfer)]
            environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = LOOPBACK
            environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_ports(dp_size))
        self.server = Server(install_vllm(), "serve", model or install_model(), *flags, *arguments, env=environment)

    def computed_tokens(self, rank: int | None = None) -> int:
        labels = {} if rank is None else {"engine": str(rank)}
        return int(read_metric(self.url, "vllm:prompt_tokens_by_source_total", source="local_compute", **labels))

    def finished_requests(self) -> int:
        return int(read_metric(self.url, "vllm:request_success_total"))


class RealSglang(RealEngine):
    """SGLang on its plain torch kernels, with the NIXL transfer backend if it has a role."""

    name = "sglang"
    version = SGLANG_VERSION
    routes = (COMPLETIONS, CHAT, MESSAGES, RESPONSES, GENERATE)

    def __init__(
        self, *, dp_size: int = 1, role: Role = "mixed", cache_tokens: int = 8192, parsers: bool = False
    ) -> None:
        model = install_reasoning_model() if parsers else install_model()
        super().__init__(dp_size, role, cache_tokens)
        events = {
            "publisher": "zmq",
            "bind": True,
            "endpoint": f"tcp://{LOOPBACK}:{self.events_port}",
            "replay_endpoint": f"tcp://{LOOPBACK}:{self.replay_port}",
        }
        flags: list[object] = [
            *("--model-path", model, "--served-model-name", MODEL, "--host", LOOPBACK, "--port", self.port),
            *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
            *("--sampling-backend", "pytorch", "--disable-overlap-schedule", "--sleep-on-idle"),
            *("--context-length", cache_tokens // 2, "--max-total-tokens", cache_tokens, "--page-size", BLOCK_SIZE),
            *("--chunked-prefill-size", STEP_TOKENS, "--enable-cache-report", "--enable-metrics"),
            *("--kv-events-config", json.dumps(events)),
            *(("--dp-size", dp_size) if dp_size > 1 else ("--nccl-port", free_ports())),
        ]
        if role != "mixed":
            flags += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"]
        if parsers:
            flags += ["--reasoning-parser", "qwen3", "--tool-call-parser", "qwen25"]
        if role == "prefill":
            flags += ["--disaggregation-bootstrap-port", free_ports()]
        if role == "decode":
            flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        cores = sorted(os.sched_getaffinity(0))
        environment = _ENVIRONMENT | {
            "PYTHONPATH": str(Path(__file__).with_name("sglang_shim")),
            "TORCHDYNAMO_DISABLE": "1",
            "SGLANG_HOST_IP": LOOPBACK,
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join(str(cores[rank % len(cores)]) for rank in range(dp_size)),
            "SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": json.dumps({"num_threads": "0"}),
        }
        self.server = Server(install_sglang(), "-m", "sglang.launch_server", *flags, env=environment)

    def computed_tokens(self, rank: int | None = None) -> int:
        labels = {} if rank is None or self.dp_size == 1 else {"dp_rank": str(rank)}
        return int(read_metric(self.url, "sglang:realtime_tokens_total", mode="prefill_compute", **labels))

    def finished_requests(self) -> int:
        return int(read_metric(self.url, "sglang:num_requests_total"))
