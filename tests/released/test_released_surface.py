"""What docs/compatibility.md promises. Additions pass; a removal, a rename or a changed default fails.

The data files beside this one came from running the first release (f582958). Never edit them to make a test pass.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from coordinator.admin.routes.metrics import pod_families
from coordinator.cli import main
from coordinator.config.schema import Config
from coordinator.demo.launch import free_ports, local_url, start_worker
from coordinator.simulate.speeds import read_speeds
from coordinator.simulate.trace import read_trace
from coordinator.supervisor.runtime import Runtime
from tests.released import surface
from tests.support.client import COMPLETIONS, prose, request_body
from tests.support.serving import Coordinator
from tests.support.waiting import eventually

HERE = Path(__file__).parent
TRACE, SPEEDS = HERE / "trace.jsonl", HERE / "speeds.json"


def released(kind):
    lines = (HERE / "surface.txt").read_text().splitlines()
    facts = [line.removeprefix(f"{kind}: ") for line in lines if line.startswith(f"{kind}: ")]
    assert facts
    return facts


def assert_kept(kind, today):
    lost = sorted(set(released(kind)) - set(today))
    assert not lost, f"released {kind} that no longer hold: {lost}"
    return True


@cache
def literals():
    return set(surface.string_literals())


READERS = {
    "flags": surface.flags,
    "config": surface.config_keys,
    "chart": surface.chart_values,
    "alerts": surface.alerts,
    "exports": surface.worker_exports,
    "error codes": literals,
    "doctor causes": literals,
    "environment": literals,
    "pod metrics": lambda: (f"{f.name} {label}" for f in pod_families(Runtime(Config())) for label in f._labelnames),
}


@pytest.mark.parametrize("kind", READERS)
def test_released_names_remain(kind):
    assert_kept(kind, READERS[kind]())


@pytest.fixture(scope="module")
def fleet(smol_tokenizer):
    """A worker behind a coordinator, after one streamed request."""
    worker_port, conductor_port = free_ports(), free_ports()
    flags = ("--model", smol_tokenizer, "--served-model-name", "m", "--backend", "timed", "--block-size", 16)
    config = {
        "models": [{"instances": [{"url": local_url(worker_port)}]}],
        "conductor": {"port": conductor_port},
        "scheduler": {"shadow_policy": "round_robin"},
    }
    with Coordinator(**config) as coordinator, start_worker(worker_port, *flags):
        eventually(lambda: coordinator.probe("/readyz") == 200, 120)
        reply = coordinator.post(COMPLETIONS, request_body(COMPLETIONS, "m", prose(100, 0), stream=True))
        assert reply.status == 200
        urls = {"inference": coordinator.url, "conductor": local_url(conductor_port), "worker": local_url(worker_port)}
        yield SimpleNamespace(coordinator=coordinator, reply=reply, urls=urls)


def test_released_metrics_keep_their_types_and_labels(fleet):
    urls = (fleet.coordinator.admin_url, fleet.urls["conductor"], fleet.urls["worker"])

    def scrape():
        return [fact for url in urls for fact in surface.metrics(httpx.get(f"{url}/metrics", trust_env=False).text)]

    # Some series appear only once the rank's first event and its first load reading have arrived.
    eventually(lambda: assert_kept("metrics", scrape()), interval_seconds=0.3)


def test_released_reply_headers_remain(fleet):
    assert_kept("headers", map(str.lower, fleet.reply.headers))


def test_the_admin_api_keeps_its_routes_and_schemas(fleet):
    assert_kept("admin", surface.admin_api(fleet.coordinator.admin.get("/openapi.json").json()))
    assert_kept("explain", surface.key_paths(fleet.coordinator.explain({"prompt": prose(100, 0)}, token_ids=True)))


@pytest.mark.parametrize("port", ["inference", "conductor", "worker"])
def test_released_routes_are_served(fleet, port):
    routes = [*released(f"{port} routes"), "GET /never-released", "POST /never-released"]
    assert list(surface.served_routes(fleet.urls[port], routes)) == routes[:-2]


def test_the_snapshot_that_the_conductors_tests_restore_is_the_one_that_the_release_wrote():
    snapshot = HERE.parent / "conductor" / "snapshot" / "format-1.snapshot"
    digest = "b2509212c24884bc7f331c62fd3fd3fc9c86ee3dd98b1969578bafd08238dfe5"
    assert hashlib.sha256(snapshot.read_bytes()).hexdigest() == digest


def test_a_trace_recorded_by_the_release_opens_whole():
    rows, requests = [json.loads(line) for line in TRACE.read_text().splitlines()], read_trace(TRACE)
    pairs = set()
    for row, request in zip(rows, requests, strict=True):
        assert request.arrival_seconds == pytest.approx((row["timestamp"] - rows[0]["timestamp"]) / 1000)
        assert (request.prompt_tokens, request.output_tokens) == (row["input_length"], row["output_length"])
        pairs |= set(zip(row["hash_ids"], request.blocks, strict=True))
    assert len(pairs) == len({written for written, _ in pairs}) == len({read for _, read in pairs})


def test_speeds_exported_by_the_release_open_whole():
    written = [(rank["a"], rank["b"], rank["c"]) for rank in json.loads(SPEEDS.read_text())["ranks"]]
    assert [(speed.a, speed.b, speed.c) for speed in read_speeds(SPEEDS)] == written


def test_simulate_replays_both_and_keeps_its_json(capsys):
    flags = ["--speeds", str(SPEEDS), "--policy", "predicted_latency", "--target-mean-seconds", "9", "--json"]
    assert main(["simulate", str(TRACE), *flags]) == 0
    document = json.loads(capsys.readouterr().out)
    assert_kept("simulate", surface.key_paths(document))
    assert document["results"][0]["summary"]["requests"] == 12
