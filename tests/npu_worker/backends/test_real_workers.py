"""Real models in real processes. NPU_WORKER_TEST_PREFILL_FLAGS and _DECODE_FLAGS choose a device or a transport."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from coordinator.demo.launch import free_ports, local_url, start_coordinator
from tests.npu_worker.backends.reference import OUTPUT_TOKENS, PROMPTS, SMOL, generate
from tests.npu_worker.device import DEVICE
from tests.npu_worker.driving import FOR_PULL, Worker
from tests.support.waiting import eventually

SMALL = ("--dtype", "float32", "--threads", 1, "--block-size", 4, "--num-blocks", 64)
GREEDY = {"model": "m", "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.mark.parametrize("handoff", ["pull", "push"])
def test_prefill_and_decode_behind_the_coordinator_equal_generate(tokenizer, handoff):
    def start(role):
        own = shlex.split(os.environ.get(f"NPU_WORKER_TEST_{role.upper()}_FLAGS", ""))
        return stack.enter_context(Worker(SMOL, *SMALL, "--device", DEVICE, "--role", role, "--handoff", handoff, *own))

    prompt = tokenizer.encode(PROMPTS[0]).ids
    with ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            prefill, decode = threads.map(start, ("prefill", "decode"))
        port = free_ports(2)
        stack.enter_context(start_coordinator(port, port + 1, "--prefill", prefill.url, "--decode", decode.url))
        body = GREEDY | {"prompt": PROMPTS[0]}
        reply = httpx.post(f"{local_url(port)}/v1/completions", json=body, timeout=120, trust_env=False)
        assert reply.status_code == 200, reply.text
        assert reply.json()["choices"][0]["token_ids"] == generate(SMOL, tuple(prompt))[0]
        assert decode.metric("vllm:external_prefix_cache_hits_total") == len(prompt)
        eventually(lambda: prefill.idle() and decode.idle())
        assert prefill.metric("vllm:generation_tokens_total") == 1


def test_ranks_run_in_processes_of_their_own_and_the_worker_ends_with_any_of_them(tiny_llama, smol_tokenizer):
    flags = ("--tokenizer", smol_tokenizer, "--device", "cpu", "--dp-size", 2, "--kv-transfer-config", "{}")
    prompt = list(range(10, 31))
    with Worker(tiny_llama, *SMALL, *flags) as worker:

        def ask(rank, **more):
            return worker.post(headers={"x-data-parallel-rank": str(rank)}, prompt=prompt, **GREEDY | more)

        params = ask(0, max_tokens=1, kv_transfer_params=FOR_PULL).json()["kv_transfer_params"]
        reply = ask(1, kv_transfer_params=params).json()
        assert reply["choices"][0]["token_ids"] == generate(tiny_llama, tuple(prompt))[0]
        assert worker.metric("vllm:external_prefix_cache_hits_total", engine="1") == len(prompt)
        assert ask(1, kv_transfer_params=params | {"remote_signature": ""}).status_code == 400
        assert ask(1, response_format={"type": "json_object"}).status_code == 400
        eventually(worker.idle)
        assert worker.complete("/reset_prefix_cache") == {"success": True}

        first, second = psutil.Process(worker.server.process.pid).children()
        first.kill()
        assert worker.server.process.wait(60) == 1
        assert "failed: its process exited" in worker.server.output()
        assert not second.is_running()
