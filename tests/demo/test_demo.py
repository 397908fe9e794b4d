import re
import socket

import httpx
import psutil
import pytest

from coordinator.cli import main
from coordinator.demo.launch import Server, free_ports, local_url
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


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_an_unusable_port_is_refused_before_anything_starts(flag, capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        for port, complaint in ((holder.getsockname()[1], "is in use"), (65536, "from 1 to 65535")):
            with pytest.raises(SystemExit, match="2"):
                main(["demo", "--timed", flag, str(port)])
            assert complaint in capsys.readouterr().err
