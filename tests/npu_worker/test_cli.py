import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from coordinator.demo.launch import free_ports, local_url, start_worker
from engine_adapters.npu_worker.cli import build_parser
from tests.npu_worker.driving import Worker

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from engine_adapters.npu_worker.cli import main; main()"


def last_words(*flags):
    """Runs the command where torch cannot be imported, and returns the one line that it ends with."""
    command = [sys.executable, "-c", WITHOUT_TORCH, "--port", "0", "--no-kv-events", *map(str, flags)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--backend", "torch"], "install the `worker` extra"),
        (["--block-size", "0"], "--block-size: '0' is not a whole number from 1"),
        (["--speed", "nan"], "--speed"),
        (["--role", "decode", "--kv-transfer-config", "{"], "--kv-transfer-config"),
        (["--chat-template", "no-such-file"], "no-such-file"),
        (["--coordinator", "ftp://127.0.0.1"], "http"),
    ],
)
def test_a_bad_start_says_why_in_one_line(smol_tokenizer, flags, cause):
    assert cause in last_words("--model", smol_tokenizer, "--backend", "timed", *flags)


def test_what_a_link_cannot_work_with_is_named(smol_tokenizer, tmp_path, monkeypatch):
    flags = ("--model", smol_tokenizer, "--backend", "timed", "--coordinator", local_url(free_ports()))
    assert "--api-key must be" in last_words(*flags, "--api-key", "clé")
    (folder := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    assert "set TMPDIR" in last_words(*flags)


def test_a_port_in_use_is_named(smol_tokenizer):
    port = free_ports()
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port}" in last_words("--model", smol_tokenizer, "--backend", "timed", "--port", port)


def test_instances_in_one_process_are_independent_and_need_no_torch(smol_tokenizer):
    port, events_port = free_ports(2), free_ports(4)
    flags = ("--backend", "timed", "--zero-cost", "--instances", 2, "--dp-size", 2, "--kv-events-port", events_port)
    with start_worker(port, "--model", smol_tokenizer, *flags) as server, httpx.Client(trust_env=False) as client:
        server.wait_ready(f"{local_url(port + 1)}/health")
        body = {"prompt": [1] * 129, "max_tokens": 1}
        replies = [client.post(f"{local_url(port + index)}/v1/completions", json=body).json() for index in (0, 1, 0)]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 128]
        sources = client.get(f"{local_url(port + 1)}/kv_event_sources").json()
        assert sources["1"]["endpoint"] == f"tcp://127.0.0.1:{events_port + 3}"
        assert not any("libtorch" in region.path for region in psutil.Process(server.process.pid).memory_maps())


@pytest.mark.parametrize(("drain_seconds", "ending"), [(100, '"finish_reason":"length"'), (0, "shutting down")])
def test_sigterm_lets_a_stream_finish_or_tells_it_why_not(smol_tokenizer, drain_seconds, ending):
    body = {"prompt": "a", "max_tokens": 20 if drain_seconds else 250, "stream": True}
    with Worker.timed(smol_tokenizer, "--token-rate", 20, "--drain-seconds", drain_seconds) as worker:
        with worker.http.stream("POST", "/v1/completions", json=body) as reply:
            worker.server.process.terminate()
            *_, last, done, _ = reply.read().decode().split("\n\n")
        assert ending in last and done == "data: [DONE]"
        assert worker.server.process.wait(60) == 0
        assert "Traceback" not in worker.server.output()


def test_the_manual_names_every_flag_and_its_example_runs(smol_tokenizer, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "worker.md").read_text()
    flags = set(re.findall(r"--[a-z][a-z-]+", " ".join(build_parser().format_usage().split())))
    assert {flag for flag in flags if f"`{flag}`" not in manual} == set()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(re.sub(r'model="[^"]+"', f'model="{smol_tokenizer}", backend="timed"', example))
    assert capsys.readouterr().out.endswith(" length\n")


def test_a_key_saved_with_a_line_end_reads_like_a_clean_one(monkeypatch):
    monkeypatch.setenv("NPU_WORKER_API_KEY", "secret\r\n")
    assert build_parser().parse_args(["--model", "m"]).api_key == "secret"


def test_a_blank_key_does_not_open_the_port(monkeypatch):
    monkeypatch.setenv("NPU_WORKER_API_KEY", "\n")
    assert build_parser().parse_args(["--model", "m"]).api_key
