"""The fleet and the settings change at run time, and no request notices."""

import signal
import time

from coordinator.routing.model_search import SEARCH_INTERVAL_SECONDS
from tests.support.client import CHAT, COMPLETIONS, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.waiting import eventually


def instances_used(coordinator, model):
    """Enough new connections to meet both front ends."""
    return {coordinator.post(CHAT, request_body(CHAT, model, prose(20))).rank[0] for _ in range(16)}


def test_an_instance_is_added_cordoned_and_drained(serve, vllm, model):
    first, second = vllm(), vllm()
    coordinator = serve(first, scheduler={"policy": "round_robin"})
    assert coordinator.admin.post("/instances", json=second.config(model=model)).is_success
    coordinator.wait_serving(second)
    assert instances_used(coordinator, model) == {first.id, second.id}

    warm = request_body(COMPLETIONS, model, list(range(1, 66)))
    second.warm(0, warm["prompt"])
    coordinator.wait_hits(warm, {(second.id, 0): 64})
    second.publishers[0].buffer.clear()  # So that only a kept index can give the hit again.
    assert coordinator.admin.post(f"/instances/{second.id}/cordon").is_success
    eventually(lambda: instances_used(coordinator, model) == {first.id})
    assert coordinator.admin.post(f"/instances/{second.id}/uncordon").is_success
    coordinator.wait_hits(warm, {(second.id, 0): 64})

    second.script(Fault(hold_at=2))
    body = request_body(CHAT, model, "Hello", stream=True)
    calls = [coordinator.open(CHAT, body).first_token() for _ in range(2)]
    assert second.open_requests
    assert coordinator.admin.delete(f"/instances/{second.id}").is_success
    eventually(lambda: instances_used(coordinator, model) == {first.id})
    assert coordinator.state(second) == "draining"
    second.release()
    assert {call.finish().text for call in calls} == {first.expected_text(CHAT, body, 4)}
    assert {received.state for received in second.requests} == {"finished"}
    eventually(lambda: coordinator.state(second) is None)
    eventually(lambda: second.id not in coordinator.admin.get("/metrics").text)


def test_a_reload_reaches_every_front_end_and_a_bad_file_changes_nothing(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine)
    body = request_body(CHAT, model, "Hello")
    serve(engine, listen={"routing_headers": False})
    eventually(lambda: not any("x-kv-instance" in coordinator.post(CHAT, body).headers for _ in range(16)))
    coordinator.config_file.write_text("listen: {routing_headers: true}\nmodles: []\n")
    coordinator.server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "fleet.yaml:2" in coordinator.log())
    replies = [coordinator.post(CHAT, body) for _ in range(16)]
    assert {(reply.status, reply.headers["x-kv-instance"]) for reply in replies} == {(200, None)}


def test_sigterm_fails_readiness_finishes_streams_and_leaves_no_child(vllm, model):
    engine = vllm()
    with Coordinator(models=[model_of(engine)], listen={"shutdown_grace_seconds": 4}) as coordinator:
        children = coordinator.wait_serving(engine).children()
        assert len(children) >= 2
        engine.script(Fault(hold_at=2))
        body = request_body(CHAT, model, "Hello", stream=True)
        short = coordinator.open(CHAT, body).first_token()
        engine.token_seconds = 0.05
        endless = coordinator.open(CHAT, body | {"max_tokens": 100_000}).first_token()
        coordinator.server.process.terminate()
        eventually(lambda: coordinator.probe("/readyz") == 503)
        engine.release()
        assert short.finish().text == engine.expected_text(CHAT, body, 4)
        assert endless.finish().documents[-1]["error"]["message"], "past the grace period, but not a silent cut"
        assert coordinator.server.process.wait(30) == 0
        assert not [child for child in children if child.is_running()]


def test_a_new_adapter_is_found_when_asked_for_and_unknown_names_cause_no_storm(serve, vllm):
    engine = vllm()
    # The periodic look at /v1/models is out of reach.
    coordinator = serve(engine, health={"interval_seconds": 60})
    engine.adapters = ("fresh",)
    eventually(lambda: coordinator.post(COMPLETIONS, request_body(COMPLETIONS, "fresh", "Hi")).status == 200)

    engine.probes.clear()
    began = time.monotonic()
    assert {coordinator.post(COMPLETIONS, request_body(COMPLETIONS, f"no-{n}", "Hi")).status for n in range(40)} == {
        404
    }
    assert engine.probes.count("/v1/models") <= 2 + (time.monotonic() - began) / SEARCH_INTERVAL_SECONDS
    assert "/version" not in engine.probes
