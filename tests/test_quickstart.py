"""Runs the commands of docs/quickstart.md, with free ports and the tokenizer that is already downloaded."""

import re
import shlex
import subprocess
from pathlib import Path

from coordinator.demo.launch import free_ports, start_coordinator, start_worker
from tests.conftest import SMOL

PAGE = Path(__file__).parents[1] / "docs" / "quickstart.md"


def test_the_second_request_hits_as_the_page_shows(smol_tokenizer):
    ports = {default: free_ports() for default in ("8000", "8080", "8081")}
    page = re.sub(r"(?<=:)80\d\d", lambda port: str(ports[port[0]]), PAGE.read_text())
    _, engine, serve, requests, shown, *_ = re.findall(
        r"```\w*\n(.*?)```", page.replace(SMOL, str(smol_tokenizer)), re.S
    )
    with (
        start_worker(ports["8000"], *shlex.split(engine.removeprefix("npu-worker "))),
        start_coordinator(ports["8080"], ports["8081"], *shlex.split(serve.removeprefix("kv-coordinator serve "))),
    ):
        printed = subprocess.check_output(["bash", "-c", f"export no_proxy='*'\n{requests}"], text=True, timeout=120)
    assert printed == shown
