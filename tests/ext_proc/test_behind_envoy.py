"""The picker as clients and engines see it through a real Envoy. The tests share one fleet; the last stops it."""

import contextlib
import http.client
import json
import math
import signal
import socket
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from coordinator.demo.launch import free_ports
from coordinator.scheduler.load.speed import TRUSTED_SAMPLES
from tests.ext_proc.gateway import SUBSET, Gateway
from tests.support.client import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, Call, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.sglang import Sglang
from tests.support.vllm import Vllm
from tests.support.waiting import eventually

KEY = {"authorization": "Bearer red-key"}
SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"


@pytest.fixture(scope="module")
def running(smol_tokenizer):
    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(Vllm(smol_tokenizer, dp_size=2, api_key="engine-key")) for _ in "ab")
        slow = stack.enter_context(Vllm(smol_tokenizer, model="slow"))
        sglang = stack.enter_context(Sglang(smol_tokenizer, model="sglang", dp_size=2))
        by_name = model_of(sglang)
        by_name["instances"][0] |= {"url": f"http://localhost:{sglang.port}", "id": sglang.id}
        picker = {"port": free_ports(), "health_port": free_ports(), "fallbacks": 1}
        coordinator = Coordinator(
            picker=picker,
            listen={"processes": 1, "max_body_bytes": 2 << 20, "team_header": "x-team"},
            # So that an engine that has died is still chosen.
            health={"failures": 1_000_000},
            api_keys=[
                {"name": "red", "key": "red-key", "gateway": True},
                {"name": "green", "tokens_per_minute": 50},
                {"name": "blue", "key": "blue-key", "cache_salt": "blue", "max_open_requests": 1},
            ],
            models=[model_of(a, b), model_of(slow), by_name],
        )
        stack.enter_context(coordinator)
        gateway = stack.enter_context(Gateway(picker["port"], [a, b, slow, sglang]))
        coordinator.wait_serving(a, b, slow, sglang)
        yield SimpleNamespace(coordinator=coordinator, gateway=gateway, a=a, b=b, slow=slow, sglang=sglang, **picker)


@pytest.fixture
def fleet(running):
    """No test may leak a reservation or log a traceback."""
    coordinator = running.coordinator
    coordinator.zero_counters()
    for engine in (running.a, running.b, running.slow, running.sglang):
        engine.requests.clear()
        engine.faults.clear()
    yield running
    running.gateway.leave_all()
    print(coordinator.log()[-3000:])
    eventually(lambda: coordinator.metric("open_requests") + coordinator.metric("rank_in_flight") == 0, 15)
    assert "Traceback" not in coordinator.log()


def cached_on(fleet, engine, rank, seed):
    """A request whose prompt only this rank has."""
    body = request_body(COMPLETIONS, "model", list(range(seed, seed + 65)))
    engine.warm(rank, body["prompt"])
    fleet.coordinator.wait_hits(body, {(engine.id, rank): 64})
    return body


def record_of(fleet, call):
    def finished():
        found = fleet.coordinator.admin.get(f"/requests/{call.headers['x-request-id']}").json()
        return found.get("phase") == "done" and found

    return eventually(finished)


def health(port, service):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    return answer.ServingStatus.Name(answer.status)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES, RESPONSES])
def test_a_second_request_goes_to_the_rank_that_served_the_first(fleet, path, stream):
    body = request_body(path, "model", prose(100), stream=stream)
    first = fleet.gateway.post(path, body, KEY)
    assert (first.status, first.text) == (200, fleet.a.expected_text(path, body, 4))
    second = fleet.gateway.post(path, body, KEY)
    assert (second.rank, second.reason) == (first.rank, "cache_hit")
    cold, warm = fleet.a.requests + fleet.b.requests
    assert cold.pinned and warm.rank == first.rank[1] and warm.cached_tokens == second.predicted > first.predicted + 64
    assert second.raw == warm.sent


def test_a_client_can_choose_neither_endpoint_nor_rank_and_its_key_stays_behind(fleet):
    body = cached_on(fleet, fleet.b, 1, 1000)
    forged = {"x-gateway-destination-endpoint": fleet.a.id, "x-data-parallel-rank": "0", "x-api-key": "red-key"}
    call = fleet.gateway.post(COMPLETIONS, body | {"data_parallel_rank": 0}, forged | {"x-own": "kept"})
    (received,) = fleet.b.requests
    assert call.status == 200 and received.rank == 1 and "data_parallel_rank" not in received.body
    assert received.headers["authorization"] == "Bearer engine-key" and "x-api-key" not in received.headers
    assert received.headers["x-own"] == "kept"
    assert received.headers["x-gateway-destination-endpoint"] == f"{fleet.b.id},{fleet.a.id}"


def test_a_pin_in_the_body_reaches_an_instance_that_is_known_by_name(fleet):
    body = {"model": "sglang", "input_ids": list(range(1, 66)), "sampling_params": {"max_new_tokens": 2}}
    fleet.sglang.warm(1, body["input_ids"])
    fleet.coordinator.wait_hits({"model": "sglang", "prompt": body["input_ids"]}, {(fleet.sglang.id, 1): 64})
    assert fleet.gateway.post(GENERATE, body, KEY).status == 200
    (received,) = fleet.sglang.requests
    assert (received.pinned, received.rank) == (True, 1)
    assert received.headers["x-gateway-destination-endpoint"] == fleet.sglang.id


def test_large_bodies_pass_unchanged_in_both_directions(fleet):
    fleet.a.script(Fault(padding_bytes=900_000))
    raw = json.dumps(request_body(COMPLETIONS, "model", "Hi", stream=True, user="é" * 250_000), indent=3).encode()
    call = fleet.gateway.post(COMPLETIONS, raw, KEY, among=[fleet.a])
    (received,) = fleet.a.requests
    assert received.raw == raw and call.raw == received.sent and len(call.raw) > 3_000_000


def test_a_request_that_ends_with_trailers_is_whole(fleet):
    body = json.dumps(request_body(COMPLETIONS, "model", "Hi")).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-api-key: red-key\r\ntransfer-encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", fleet.gateway.trailers_port), 30) as client:
        client.sendall(head + b"%x\r\n%b\r\n0\r\nx-checksum: 1\r\n\r\n" % (len(body), body))
        (reply := http.client.HTTPResponse(client)).begin()
        (received,) = fleet.a.requests + fleet.b.requests
        assert (received.raw, reply.status, reply.read()) == (body, 200, received.sent)


def test_the_subset_hint_outweighs_the_cache(fleet):
    body = cached_on(fleet, fleet.a, 0, 2000)
    assert fleet.gateway.post(COMPLETIONS, body, KEY, among=[fleet.b, fleet.slow]).rank[0] == fleet.b.id
    assert [each.headers["x-gateway-destination-endpoint"] for each in fleet.b.requests] == [fleet.b.id]
    for hint in (fleet.slow.id, ","):
        refused = fleet.gateway.post(COMPLETIONS, body, KEY | {SUBSET: hint})
        assert refused.status == 503 and "subset hint" in refused.error["error"]["message"]
    assert not fleet.a.requests + fleet.slow.requests


def test_a_long_prompt_is_sliced_and_holds_the_next_one_in_the_queue(fleet):
    engine, gateway = fleet.slow, fleet.gateway

    def prompt(first, tokens):
        return request_body(COMPLETIONS, "slow", [first, *range(tokens)], stream=True)

    engine.prefill_seconds = 0.1
    for first in range(10, 10 + TRUSTED_SAMPLES + 1):
        gateway.post(COMPLETIONS, prompt(first, 300), KEY)
    engine.prefill_seconds = 0
    engine.requests.clear()
    engine.script(Fault(hold_at=0, times=math.inf))
    long = gateway.open(COMPLETIONS, prompt(1, 20_000), KEY)
    assert eventually(lambda: engine.running(0) and engine.requests[0]).body["max_tokens"] == 1
    waiting = gateway.open(COMPLETIONS, prompt(2, 20_000), KEY)
    eventually(lambda: fleet.coordinator.admin.get("/requests?open=true").text.count('"phase":"queued"') == 2)
    waiting.leave()
    eventually(lambda: fleet.coordinator.metric("requests_total", status="499") == 1)
    engine.faults.clear()
    engine.release()
    assert long.finish().text == engine.expected_text(COMPLETIONS, prompt(1, 20_000), 4)
    (whole,) = [each for each in engine.requests if each.body["max_tokens"] > 1]
    assert whole.cached_tokens > 0 and long.reported == 0


def test_teams_have_the_proxys_limits_salts_and_usage(fleet):
    blue, metric = {"x-api-key": "blue-key"}, fleet.coordinator.metric
    body = request_body(COMPLETIONS, "model", list(range(3000, 3040))) | {"stream": True}
    fleet.a.script(Fault(hold_at=2))
    call = fleet.gateway.open(COMPLETIONS, body, blue, among=[fleet.a]).first_token()
    for refused in (fleet.gateway.post(COMPLETIONS, body, blue), fleet.coordinator.post(COMPLETIONS, body, blue)):
        assert refused.status == 429 and refused.headers["retry-after"]
    fleet.a.release()
    assert b'"total_tokens"' not in call.finish().raw
    assert fleet.a.requests[0].body["cache_salt"] == "blue"
    eventually(lambda: metric("usage_tokens_total", key="blue", kind="output") == 4)
    assert metric("usage_tokens_total", key="blue", kind="prompt") == 40


def test_a_team_that_the_gateway_names_is_held_to_its_tokens(fleet):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    green = KEY | {"x-team": "green", "x-vllm-priority": "-9", "traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    body = request_body(COMPLETIONS, "model", list(range(3100, 3150)), priority=-100)
    served, refused = (fleet.gateway.post(COMPLETIONS, body, green) for _ in range(2))
    assert (served.status, served.headers["x-ratelimit-remaining-tokens"]) == (200, "0")
    assert (refused.status, refused.headers["x-ratelimit-limit-tokens"]) == (429, "50") and refused.headers[
        "retry-after"
    ]
    (received,) = fleet.a.requests + fleet.b.requests
    assert "priority" not in received.body and "x-vllm-priority" not in received.headers
    record = record_of(fleet, served)
    assert (record["key_name"], record["output_tokens"], record["trace_id"]) == ("green", 4, trace_id)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "code"),
    [
        (CHAT, {"model": "model"}, {}, 401, "invalid_api_key"),
        (CHAT, b"{", KEY, 400, "invalid_json"),
        (CHAT, b"", KEY, 400, "invalid_json"),
        (CHAT, {"model": "model", "user": "x" * (2 << 20)}, KEY, 413, "body_too_large"),
        ("/reset_prefix_cache", {}, KEY, 404, "not_found"),
    ],
    ids=["no key", "bad JSON", "no body", "too large", "an engine's own route"],
)
def test_a_refusal_is_the_proxys_and_reaches_no_engine(fleet, path, body, headers, status, code):
    call = fleet.gateway.post(path, body, headers)
    assert (call.status, call.error["error"]["code"]) == (status, code)
    assert call.headers["content-type"] == "application/json"
    assert not fleet.a.requests + fleet.b.requests and path not in fleet.a.probes + fleet.b.probes
    eventually(lambda: fleet.coordinator.metric("requests_total", status=str(status)) == 1)


def test_requests_with_no_body_are_answered_or_sent_to_the_holder(fleet):
    listed = fleet.gateway.post("/v1/models", None, KEY, method="GET").documents[0]["data"]
    assert {card["id"] for card in listed} == {"model", "slow", "sglang"}
    stored = fleet.gateway.post(RESPONSES, request_body(RESPONSES, "model", "Hi"), KEY, among=[fleet.b])
    path = f"/v1/responses/{stored.documents[0]['id']}"
    fetched = fleet.gateway.post(path, None, KEY, method="GET")
    assert fetched.rank[0] == fleet.b.id and path in fleet.b.probes and path not in fleet.a.probes


def test_a_client_that_leaves_in_mid_reply_stops_the_engine(fleet):
    fleet.a.script(Fault(hold_at=2))
    call = fleet.gateway.open(CHAT, request_body(CHAT, "model", "Hi", stream=True), KEY, among=[fleet.a]).first_token()
    assert fleet.coordinator.in_flight(fleet.a) == 1
    call.leave()
    eventually(lambda: fleet.a.requests[0].state == "aborted")
    assert record_of(fleet, call)["status"] == 499


def test_an_engines_error_is_passed_on_and_not_retried(fleet):
    body = cached_on(fleet, fleet.a, 1, 4000)
    fleet.a.script(Fault(status=500), Fault(error_at=2))
    failed = fleet.gateway.post(COMPLETIONS, body, KEY)
    assert (failed.status, failed.error["error"]["message"]) == (500, "scripted failure")
    broken = fleet.gateway.post(COMPLETIONS, body | {"stream": True}, KEY)
    assert (
        broken.text == fleet.a.expected_text(COMPLETIONS, body, 2) and broken.error["error"]["code"] == "stream_broken"
    )
    assert (len(fleet.a.requests), len(fleet.b.requests)) == (2, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_an_operator_can_cancel_a_request_that_is_at_an_engine(fleet, stream):
    fleet.a.script(Fault(hold_at=2))
    call = fleet.gateway.open(CHAT, request_body(CHAT, "model", "Hi", stream=stream), KEY, among=[fleet.a])
    (received,) = eventually(lambda: fleet.a.requests)
    if stream:
        call.first_token()
    assert fleet.coordinator.admin.delete(f"/requests/{received.headers['x-request-id']}").is_success
    assert call.finish().error["error"]["code"] == "cancelled"
    eventually(lambda: received.state == "aborted")


def test_a_connection_that_the_engine_breaks_is_broken_for_the_client_too(fleet):
    fleet.a.script(Fault(hold_at=2, cut_at=2))
    call = fleet.gateway.open(CHAT, request_body(CHAT, "model", "Hi", stream=True), KEY, among=[fleet.a]).first_token()
    fleet.a.release()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        call.finish()
    assert record_of(fleet, call)["status"] == 499


def test_a_wrong_body_mode_is_named(fleet):
    call = Call(fleet.gateway.misconfigured_url, CHAT, request_body(CHAT, "model", "Hi"), KEY).finish()
    assert call.status == 500 and "request_body_mode: FULL_DUPLEX_STREAMED" in call.error["error"]["message"]
    assert not fleet.a.requests + fleet.b.requests + fleet.slow.requests + fleet.sglang.requests


def test_the_reservation_follows_the_gateway_to_a_fallback(fleet):
    a, b, coordinator = fleet.a, fleet.b, fleet.coordinator
    first, second = cached_on(fleet, b, 1, 5000), cached_on(fleet, b, 1, 6000)
    b.refuse_connections()
    alone = fleet.gateway.post(COMPLETIONS, first, KEY, among=[b])
    assert (alone.status, alone.error["error"]["code"]) == (502, "engine_failed")
    assert not a.requests + fleet.slow.requests + fleet.sglang.requests
    a.script(Fault(hold_at=2, times=2))
    streamed = fleet.gateway.open(COMPLETIONS, first | {"stream": True}, KEY).first_token()
    assert (streamed.rank, streamed.predicted, a.requests[0].rank) == ((a.id, 1), 0, 1)
    eventually(lambda: (coordinator.in_flight(a), coordinator.in_flight(b)) == (1, 0))

    # This one's report comes only with its whole reply, by when the instance that was skipped is known to be down.
    whole = fleet.gateway.open(COMPLETIONS, second, KEY)
    eventually(lambda: len(a.requests) == 2)
    coordinator.reload(health={"failures": 1})
    eventually(lambda: coordinator.sync(b.id)["state"] == "down")
    a.release()
    for call, body in ((streamed, first), (whole, second)):
        assert call.finish().text == a.expected_text(COMPLETIONS, body, 4)
        assert [each["instance"] for each in record_of(fleet, call)["attempts"]] == [b.id, a.id]


def test_health_is_on_both_ports_and_an_open_stream_outlasts_the_start_of_a_stop(running):
    for port in (running.port, running.health_port):
        assert [health(port, name) for name in ("liveness", "readiness", SERVICE)] == ["SERVING"] * 3
    running.a.script(Fault(hold_at=2))
    body = request_body(CHAT, "model", "Hi", stream=True)
    call = running.gateway.open(CHAT, body, KEY, among=[running.a]).first_token()
    running.coordinator.server.process.send_signal(signal.SIGTERM)
    eventually(lambda: health(running.health_port, "readiness") == "NOT_SERVING")
    assert health(running.health_port, "liveness") == "SERVING"
    running.a.release()
    assert call.finish().text == running.a.expected_text(CHAT, body, 4)
    assert running.coordinator.server.process.wait(60) == 0 and "Traceback" not in running.coordinator.log()
