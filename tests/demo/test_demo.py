import re

import httpx
import psutil

from coordinator.launch import Server, free_ports, local_url
from tests.support.waiting import eventually


def test_the_timed_demo_beats_round_robin_keeps_serving_and_leaves_nothing_behind(smol_tokenizer):
    port = free_ports(2)
    flags = ("--timed", "--model", smol_tokenizer, "--port", port, "--admin-port", port + 1)
    with Server.module("coordinator", "demo", *flags) as demo:
        eventually(lambda: "Serving until" in demo.output() or demo.process.poll() is not None, timeout_seconds=200)
        round_robin, ours = map(int, re.findall(r"(\d+)%", demo.output()))
        assert round_robin < 70 < ours
        body = {"model": "demo", "prompt": "Hello", "max_tokens": 1}
        assert httpx.post(f"{local_url(port)}/v1/completions", json=body, trust_env=False).status_code == 200
        children = psutil.Process(demo.process.pid).children(recursive=True)
        demo.process.terminate()
        assert demo.process.wait(60) == 0
        assert not psutil.wait_procs(children, timeout=30)[1]
