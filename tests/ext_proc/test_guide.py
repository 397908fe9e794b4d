"""Runs the commands of docs/gateway.md, with free ports and the tokenizer that is already downloaded."""

import re
import shlex
import subprocess
from pathlib import Path

from bench import envoy
from coordinator.demo.launch import Server, free_ports, start_coordinator, start_worker
from tests.conftest import SMOL
from tests.deploy.programs import program

ROOT = Path(__file__).parents[2]


def test_the_second_request_through_envoy_hits_as_the_page_shows(smol_tokenizer, tmp_path, monkeypatch):
    first = free_ports(2)
    ports = {"8000": first, "8001": first + 1, "9002": free_ports(), "10000": free_ports()}

    def local(file):
        text = (ROOT / file).read_text().replace(SMOL, str(smol_tokenizer)).replace("\\\n", "")
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), text)

    _, _, engines, config, serve, gateway, requests, shown, *_ = re.findall(
        r"```\w*\n(.*?)```", local("docs/gateway.md"), re.S
    )
    monkeypatch.chdir(tmp_path)
    Path("picker.yaml").write_text(config)
    Path("deploy/gateway").mkdir(parents=True)
    Path("deploy/gateway/envoy.yaml").write_text(local("deploy/gateway/envoy.yaml"))
    binary = program("envoy")
    with (
        start_worker(first, *shlex.split(engines.removeprefix("npu-worker "))),
        start_coordinator(free_ports(), free_ports(), *shlex.split(serve.removeprefix("kv-coordinator serve "))),
        envoy.wait_listening(Server(binary, *shlex.split(gateway.removeprefix("envoy "))), ports["10000"]),
    ):
        printed = subprocess.check_output(["bash", "-c", f"export no_proxy='*'\n{requests}"], text=True, timeout=120)
    assert printed == shown
