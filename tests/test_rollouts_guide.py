"""Runs the commands of docs/rollouts.md, with free ports and the tokenizer that is already downloaded."""

import re
import shlex
import subprocess
from pathlib import Path

from coordinator.demo.launch import free_ports, local_url, start_coordinator, start_worker
from tests.conftest import SMOL

PAGE = Path(__file__).parents[1] / "docs" / "rollouts.md"


def test_the_commands_print_what_the_page_shows(smol_tokenizer):
    first = free_ports(2)
    ports = {"8000": first, "8001": first + 1, "8080": free_ports(), "8081": free_ports()}
    steps = PAGE.read_text().partition("\n## Canaries")[0].replace(SMOL, str(smol_tokenizer))
    steps = re.sub(r"(?<=:)80\d\d", lambda port: str(ports[port[0]]), steps)
    (_, engines), (_, serve), *blocks = re.findall(r"```(\w*)\n(.*?)```", steps, re.S)
    script, shown = ("".join(text for kind, text in blocks if kind == wanted) for wanted in ("sh", ""))
    with (
        start_worker(first, *shlex.split(engines)[1:]).wait_ready(f"{local_url(first + 1)}/health"),
        start_coordinator(ports["8080"], ports["8081"], *shlex.split(serve)[2:]),
    ):
        printed = subprocess.check_output(["bash", "-ec", f"export no_proxy='*'\n{script}"], text=True, timeout=120)
    assert printed == shown
