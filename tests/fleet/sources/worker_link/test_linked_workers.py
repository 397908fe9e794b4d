"""Real processes: `serve` with two front ends, and timed workers that listen on no port."""

import signal
import ssl
from contextlib import ExitStack

import httpx
import psutil
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from coordinator.demo.launch import Server, free_ports
from tests.support.client import CHAT, COMPLETIONS, prose, request_body
from tests.support.serving import Coordinator
from tests.support.waiting import eventually

KEY = "admin-key"
MODEL = "smol"


class Fleet:
    def __init__(self, coordinator, tokenizer, stack):
        self.coordinator, self._tokenizer, self._stack = coordinator, tokenizer, stack

    def serving(self):
        listed = self.coordinator.admin.get("/instances").json()["instances"]
        return {instance["id"] for instance in listed if instance["state"] == "serving"}

    def start(self, *extra_flags, **variables):
        """A worker for each list of flags, by its instance's id."""
        flags = ["--model", self._tokenizer, "--served-model-name", MODEL, "--backend", "timed", "--block-size", 16]
        flags += ["--token-rate", 100, "--drain-seconds", 60, "--coordinator", self.coordinator.admin_url]
        environment = {"KV_COORDINATOR_ADMIN_KEY": KEY} | variables
        servers = [
            self._stack.enter_context(Server.module("engine_adapters.npu_worker", *flags, *more, env=environment))
            for more in extra_flags
        ]
        workers = {self._name(server): server for server in servers}
        eventually(lambda: self.serving() == set(workers) and self.coordinator.probe("/readyz") == 200, 120, 0.1)
        self.coordinator.sync(next(iter(workers)))
        return workers

    def _name(self, server):
        def linked():
            assert " as link-" in server.output(), server.output()
            return "link-" + server.output().partition(" as link-")[2].split()[0]

        return eventually(linked, 120, 0.1)


@pytest.fixture(scope="module")
def coordinator(smol_tokenizer):
    models = [{"name": MODEL, "tokenizer": str(smol_tokenizer)}]
    with Coordinator(listen={"processes": 2}, admin={"api_key": KEY}, models=models) as coordinator:
        yield coordinator


@pytest.fixture
def fleet(coordinator, smol_tokenizer):
    with ExitStack() as stack:
        yield Fleet(coordinator, smol_tokenizer, stack)


def test_linked_workers_serve_with_affinity_and_streams_outlive_them(fleet, coordinator):
    workers = fleet.start(["--dp-size", 2], ["--dp-size", 2, "--api-key", "worker-key"], [])
    for worker in workers.values():
        assert not [one for one in psutil.Process(worker.process.pid).net_connections("tcp") if one.status == "LISTEN"]

    for seed in range(6):
        body = request_body(CHAT, MODEL, prose(300, seed))
        first = coordinator.post(CHAT, body)
        assert first.status == 200, first
        cached = (first.usage["prompt_tokens"] - 1) // 16 * 16
        # Other ranks may hold the template's opening.
        eventually(lambda body=body, hit=(first.rank, cached): hit in coordinator.hits(body).items())
        again = coordinator.post(CHAT, body)
        assert (again.rank, again.predicted, again.reported, again.text) == (first.rank, cached, cached, first.text)

    coordinator.reload()
    body = request_body(COMPLETIONS, MODEL, prose(50, 99), max_tokens=150, stream=True, ignore_eos=True)
    expected = coordinator.post(COMPLETIONS, body).text

    call = coordinator.open(COMPLETIONS, body).first_token()
    workers.pop(call.rank[0]).signal_group(signal.SIGKILL)
    assert (call.finish().error, call.text, call.usage["completion_tokens"]) == (None, expected, 150)
    eventually(lambda: fleet.serving() == set(workers))

    # With no other worker left to continue it, a stream ends whole only if its own worker drains.
    call = coordinator.open(COMPLETIONS, body).first_token()
    for worker in workers.values():
        worker.process.terminate()
    assert (call.finish().error, call.text) == (None, expected)
    assert [worker.process.wait(30) for worker in workers.values()] == [0, 0]
    assert coordinator.admin.get("/instances").json()["instances"] == []


@pytest.mark.parametrize("handoff", ["pull", "push"])
def test_linked_prefill_and_decode_workers_hand_off(fleet, coordinator, handoff):
    fleet.start(*(["--role", role, "--handoff", handoff] for role in ("prefill", "decode")))
    reply = coordinator.post(COMPLETIONS, request_body(COMPLETIONS, MODEL, prose(200, 1), stream=True))
    assert (reply.status, reply.error, reply.usage["completion_tokens"]) == (200, None, 4), reply
    listed = coordinator.admin.get("/instances").json()["instances"]
    decode = next(instance for instance in listed if instance["role"] == "decode")
    families = text_string_to_metric_families(httpx.get(f"{decode['url']}/metrics", trust_env=False).text)
    received = next(family for family in families if family.name == "vllm:external_prefix_cache_hits")
    assert received.samples[0].value >= 192


def test_a_worker_links_over_tls_and_brings_its_cache_to_a_restarted_coordinator(smol_tokenizer, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(tmp_path / "admin.pem"))
    admin = {"port": free_ports(), "api_key": KEY, "tls": {"cert_file": pem, "key_file": pem}}
    body = request_body(COMPLETIONS, MODEL, prose(200, 1))
    with ExitStack() as stack:
        with Coordinator(admin=admin, tls=trust) as first:
            Fleet(first, smol_tokenizer, stack).start([], SSL_CERT_FILE=str(tmp_path / "ca.pem"))
            reply = first.post(COMPLETIONS, body)
        with Coordinator(admin=admin, tls=trust) as second:
            eventually(lambda: second.probe("/readyz") == 200, 120, 0.1)
            second.wait_hits(body, {reply.rank: (reply.usage["prompt_tokens"] - 1) // 16 * 16})
