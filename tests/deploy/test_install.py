"""The package works away from the checkout. Dependencies are borrowed from this environment, to keep it quick."""

import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from coordinator.demo.launch import Server, free_ports, local_url
from tests.deploy.programs import DEPLOY, ROOT, output_of

PACKAGES = ("coordinator", "engine_adapters")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def files_under(folder):
    found = (file for package in PACKAGES for file in (folder / package).rglob("*") if file.is_file())
    return {file.relative_to(folder) for file in found if "__pycache__" not in file.parts}


@pytest.fixture
def source(tmp_path):
    """Just what the Dockerfile copies."""
    folder = tmp_path / "source"
    folder.mkdir()
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    for names in re.findall(r"(?m)^COPY (?!--from)(.*) \S+$", (DEPLOY / "Dockerfile").read_text()):
        for name in names.split():
            assert f"!{name}" in allowed
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, source, folder):
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # A path in a .pth file is not searched for more of them, so the checkout's editable install stays hidden.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output_of(*PIP, "--python", python, "install", *OFFLINE, "--ignore-installed", "--no-compile", requirement)
    assert files_under(packages) == files_under(source)
    origins = output_of(python, "-c", f"for name in {PACKAGES}: print(__import__(name).__file__)", cwd=folder)
    assert all(Path(origin).is_relative_to(packages) for origin in origins.splitlines())
    return folder / "bin"


def test_a_wheel_holds_every_file_and_its_three_commands_serve_a_request(source, tmp_path, smol_tokenizer, monkeypatch):
    output_of(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    commands = install(next(tmp_path.glob("*.whl")), source, tmp_path / "venv")
    monkeypatch.chdir(tmp_path)
    engine, conductor, port, admin = (free_ports() for _ in range(4))
    (tmp_path / "fleet.yaml").write_text(f"conductor: {{urls: [{local_url(conductor)}]}}")
    worker_flags = ("--backend", "timed", "--port", engine, "--kv-events-port", 0, "--kv-replay-port", 0)
    flags = ("--config", "fleet.yaml", "--engine", local_url(engine), "--port", port, "--admin-port", admin)
    with (
        Server(commands / "npu-worker", "--model", smol_tokenizer, "--served-model-name", "m", *worker_flags),
        Server(commands / "kv-conductor", "--port", conductor).wait_ready(f"{local_url(conductor)}/health"),
        Server(commands / "kv-coordinator", "serve", *flags).wait_ready(f"{local_url(admin)}/readyz"),
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        reply = client.post(f"{local_url(port)}/v1/chat/completions", json=body)
        assert (reply.status_code, reply.headers["x-kv-reason"]) == (200, "cold")


def test_a_git_url_installs_all_three_commands(source, tmp_path):
    shutil.copy(ROOT / ".gitignore", source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), ("commit", "--message", "Source")):
        output_of(*git, *words)
    commands = install(f"git+{source.as_uri()}", source, tmp_path / "venv")
    for name in ("kv-coordinator", "kv-conductor", "npu-worker"):
        assert output_of(commands / name, "--help", cwd=tmp_path).startswith(f"usage: {name}")
