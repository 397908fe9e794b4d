"""`serve` with real children, in front of timed workers."""

import asyncio
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from coordinator.config.schema import Config, ModelConfig
from coordinator.core.records import MetricFamily
from coordinator.demo.launch import free_ports, start_worker
from coordinator.ipc.front_end import Configure
from coordinator.supervisor.front_ends import SILENT_CHECKS, FrontEnds
from coordinator.supervisor.runtime import Runtime
from coordinator.supervisor.totals import add_families
from tests.support.serving import Coordinator
from tests.support.waiting import eventually

PROMPT = {"model": "m", "prompt": "The tide comes in. " * 40, "max_tokens": 2}


class Worker:
    def __init__(self, tokenizer):
        self.tokenizer, self.port, self.server = tokenizer, free_ports(), None
        self.id = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.id}"

    def start(self, *flags):
        self.stop()
        timed = ("--backend", "timed", "--zero-cost", "--model", self.tokenizer, "--served-model-name", "m")
        self.server = start_worker(self.port, *timed, "--block-size", 16, *flags)
        return self

    def stop(self):
        if self.server is not None:
            self.server.stop(0)
            self.server = None


@pytest.fixture
def worker(smol_tokenizer):
    yield (worker := Worker(smol_tokenizer))
    worker.stop()


@pytest.fixture(scope="module")
def running(smol_tokenizer):
    worker = Worker(smol_tokenizer).start("--dp-size", 2)
    try:
        with Coordinator(flags=["--engine", worker.url, "--processes", 2]) as coordinator:
            eventually(lambda: coordinator.probe("/readyz") == 200, 120)
            coordinator.first_replies = [coordinator.post("/v1/completions", PROMPT) for _ in range(2)]
            yield coordinator, worker
    finally:
        worker.stop()


def report(coordinator, worker):
    return coordinator.admin.get(f"/instances/{worker.id}").json()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_url_is_enough_and_the_first_requests_after_readiness_have_affinity(running):
    coordinator, worker = running
    first, second = coordinator.first_replies
    assert (first.headers["x-kv-reason"], second.headers["x-kv-reason"]) == ("cold", "cache_hit")
    assert second.rank == first.rank
    found = report(coordinator, worker)
    expected = {"model": "m", "engine": "npu_worker", "dp_size": 2, "block_size": 16, "token_source": "local"}
    assert {key: found[key] for key in expected} == expected
    assert (found["prompts_compared"], found["warnings"]) == (4, [])
    assert coordinator.url in coordinator.log()


def test_every_metric_is_on_the_page_and_no_other(running):
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    served = set(re.findall(r"# TYPE kv_coordinator_(\w+)", running[0].admin.get("/metrics").text))
    assert served == set(re.findall(r"^\| `(\w+)` \| (?:counter|gauge|histogram)", page, re.MULTILINE))


def test_a_request_can_be_looked_up_and_a_rank_resynchronised(running):
    coordinator, worker = running
    body = PROMPT | {"prompt": "Gulls over the harbour. " * 40}
    reply = coordinator.post("/v1/completions", body, {"x-request-id": "a/b"})
    assert coordinator.admin.get("/requests/a/b").json()["attempts"][0]["dp_rank"] == reply.rank[1]
    assert [one["request_id"] for one in coordinator.admin.get("/requests?limit=1").json()["requests"]] == ["a/b"]
    assert coordinator.admin.delete("/requests/a/b").status_code == 404
    hits = eventually(lambda: coordinator.hits(body))
    assert coordinator.admin.post(f"/instances/{worker.id}/ranks/{reply.rank[1]}/resync").status_code == 200
    assert coordinator.admin.post(f"/instances/{worker.id}/ranks/2/resync").status_code == 404
    coordinator.wait_hits(body, hits)
    assert coordinator.admin.get("/speeds").json()["version"] == 1


def test_killed_front_ends_return_and_their_counts_stay(running):
    coordinator, _ = running
    before = coordinator.metric("requests_total")
    for _ in range(10):
        coordinator.post("/v1/completions", PROMPT)
    eventually(lambda: coordinator.metric("requests_total") == before + 10)
    for child in coordinator.children("coordinator.proxy"):
        child.kill()
    eventually(lambda: coordinator.metric("process_restarts_total", process="front_end") == 2)
    eventually(lambda: coordinator.metric("front_ends") == 2, 60)
    assert coordinator.post("/v1/completions", PROMPT).status == 200
    eventually(lambda: coordinator.metric("requests_total") == before + 11)


def test_a_frozen_front_ends_connections_are_taken_by_the_other(running):
    coordinator, _ = running
    frozen = coordinator.children("coordinator.proxy")[0]
    frozen.suspend()
    try:
        calls = [coordinator.open("/v1/completions", PROMPT) for _ in range(16)]
        assert [call.finish().status for call in calls] == [200] * 16
        assert frozen.status() == psutil.STATUS_STOPPED
    finally:
        frozen.resume()


async def test_a_coordinator_whose_front_ends_are_all_silent_is_not_ready(monkeypatch):
    monkeypatch.setattr("coordinator.supervisor.front_ends.CHECK_SECONDS", 0)
    runtime = Runtime(Config())
    runtime.front_ends.configure(Configure(0, Config(), [], [], {}))
    runtime.started = runtime.front_ends.all[0].listening = True
    watching = asyncio.create_task(runtime.front_ends.watch())
    assert runtime.unready_reason() == "no instance is serving"
    while runtime.front_ends.all[0].quiet_checks <= SILENT_CHECKS:
        await asyncio.sleep(0)
    watching.cancel()
    assert runtime.unready_reason() == "no front end is listening"


def test_a_frozen_conductor_is_replaced_and_told_the_fleet(running):
    coordinator, _ = running
    hits = eventually(lambda: coordinator.hits(PROMPT), 60)
    (conductor,) = coordinator.children("coordinator.conductor")
    conductor.suspend()
    eventually(lambda: is_gone(conductor), 60)
    eventually(lambda: coordinator.hits(PROMPT) == hits, 60)


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_a_port_in_use_is_one_clear_line_even_if_its_holder_would_share_it(flag):
    with socket.create_server(("127.0.0.1", port := free_ports()), reuse_port=True):
        ports = {"--port": free_ports(), "--admin-port": free_ports(), "--processes": 2, flag: port}
        command = [
            sys.executable,
            "-m",
            "coordinator",
            "serve",
            *(str(word) for pair in ports.items() for word in pair),
        ]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert f"127.0.0.1:{port}: the port is already in use" in result.stderr
    assert f"({flag})" in result.stderr
    assert "Traceback" not in result.stderr


def test_an_engine_joins_late_is_discovered_afresh_and_no_child_outlives_kill_9(worker, tmp_path):
    with Coordinator(models=[{"instances": [{"url": worker.url}]}]) as coordinator:
        assert (coordinator.probe("/readyz"), coordinator.state(worker)) == (503, "down")
        worker.start()
        eventually(lambda: coordinator.probe("/readyz") == 200, 120)
        assert report(coordinator, worker)["prompts_compared"] == 4

        (tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.role }}{% endfor %}")
        worker.start("--dp-size", 3, "--chat-template", tmp_path / "other.jinja")
        eventually(lambda: report(coordinator, worker)["token_source"] == "engine")
        assert report(coordinator, worker)["dp_size"] == 3
        eventually(lambda: "disagree with the engine's" in coordinator.log())

        settings = yaml.safe_load(coordinator.config_file.read_text())
        coordinator.reload(listen={"port": free_ports()}, admin={"api_key": "new"})
        eventually(lambda: "need a restart and keep their old values: listen.port" in coordinator.log())
        assert (coordinator.probe("/instances"), coordinator.probe("/readyz")) == (401, 200)
        assert httpx.get(f"http://127.0.0.1:{settings['listen']['port']}/health", trust_env=False).is_success

        children = coordinator.children()
        assert len(children) == 2
        coordinator.server.process.send_signal(signal.SIGKILL)
        eventually(lambda: all(map(is_gone, children)))


def test_front_ends_samples_add_up_by_name_and_labels():
    def family(*samples):
        return MetricFamily("t", "histogram", "", list(samples))

    first = family(("t_bucket", {"le": "1", "model": "a"}, 1.0), ("t_created", {}, 9.0))
    second = family(("t_bucket", {"model": "a", "le": "1"}, 2.0), ("t_bucket", {"le": "1", "model": "b"}, 5.0))
    assert add_families([first, second]) == [
        family(("t_bucket", {"le": "1", "model": "a"}, 3.0), ("t_bucket", {"le": "1", "model": "b"}, 5.0))
    ]


async def test_a_dead_front_ends_counts_go_with_their_model():
    front_ends = FrontEnds(1, on_activity=print, on_fatal=pytest.fail)
    samples = [("t_total", labels, 1.0) for labels in ({"model": "gone"}, {"model": "kept"}, {"model": ""}, {})]
    front_ends.all[0].families = [MetricFamily("t", "counter", "", samples)]
    front_ends.all[0].exited()
    front_ends.configure(Configure(0, Config(), [ModelConfig(name="kept")], [], {}))
    assert await front_ends.metrics() == [MetricFamily("t", "counter", "", samples[1:])]
