"""Retries, timeouts and breakers: what fails is taken out, and nothing else is."""

import math

import httpx
import pytest

from tests.support.client import CHAT, COMPLETIONS, prose, request_body
from tests.support.exchange import Fault
from tests.support.waiting import PATIENCE_SECONDS, eventually

ROUND_ROBIN = {"policy": "round_robin"}
ONE_SLOW_PROBE = {"timeout_seconds": PATIENCE_SECONDS, "failures": 1}


def served(coordinator, engine, stream=False):
    body = request_body(CHAT, engine.model, prose(20), stream=stream)
    reply = coordinator.post(CHAT, body)
    if (reply.status, reply.text) != (200, engine.expected_text(CHAT, body, 4)):
        pytest.fail(f"a request was lost: {reply}")
    return reply


@pytest.mark.parametrize(
    ("fault", "stream"),
    [
        ({"status": 503}, False),
        ({"status": 500, "late": True}, True),
        ({"cut_at": 0}, True),
        ({"cut_at": 2}, False),
        ({"hold_at": 0}, True),
        ({"hold_at": 2}, False),
    ],
    ids=str,
)
def test_a_request_is_retried_elsewhere_before_its_first_byte(serve, vllm, fault, stream):
    engines = vllm(dp_size=2), vllm(dp_size=2)
    coordinator = serve(
        *engines, timeouts=dict.fromkeys(("first_token_seconds", "whole_reply_seconds"), PATIENCE_SECONDS)
    )
    engines[0].faults = engines[1].faults = [Fault(**fault)]
    served(coordinator, engines[0], stream)
    assert [len(engine.requests) for engine in engines] == [1, 1]
    assert coordinator.metric("retries_total") == 1
    eventually(lambda: not engines[0].open_requests and not engines[1].open_requests)


def test_a_request_that_times_out_everywhere_gets_504(serve, vllm, model):
    engine = vllm()
    engine.script(Fault(times=math.inf, hold_at=0))
    coordinator = serve(engine, timeouts={"first_token_seconds": 0.3}, retries={"max_attempts": 2})
    reply = coordinator.post(CHAT, request_body(CHAT, model, "Hello", stream=True))
    assert reply.status == 504
    assert reply.error["error"]["message"]
    assert len(engine.requests) <= 2


def test_a_slow_prefill_is_not_held_to_the_timeout_between_tokens(serve, vllm):
    engine = vllm(prefill_seconds=PATIENCE_SECONDS + 1)
    served(serve(engine, timeouts={"between_tokens_seconds": PATIENCE_SECONDS}), engine, stream=True)
    assert len(engine.requests) == 1


def test_a_frozen_engine_is_taken_out_and_its_requests_move(serve, vllm, model):
    frozen, sound = vllm(token_seconds=0.05), vllm()
    coordinator = serve(frozen, sound, health=ONE_SLOW_PROBE, scheduler=ROUND_ROBIN)
    bodies = [request_body(CHAT, model, prose(20), 40, stream=True) for _ in range(4)]
    calls = [coordinator.open(CHAT, body).first_token() for body in bodies[:2]]
    frozen.freeze()
    calls += [coordinator.open(CHAT, body) for body in bodies[2:]]
    assert [call.finish().text for call in calls] == [sound.expected_text(CHAT, body, 40) for body in bodies]
    assert coordinator.state(frozen) != "serving"
    frozen.thaw()
    eventually(lambda: served(coordinator, sound).rank[0] == frozen.id)


def test_a_slow_health_probe_is_not_death_while_tokens_flow(serve, vllm, model):
    engine = vllm(token_seconds=0.05)
    coordinator = serve(engine, health=ONE_SLOW_PROBE)
    body = request_body(COMPLETIONS, model, "Hello", 600, stream=True)
    call = coordinator.open(COMPLETIONS, body).first_token()
    engine.health_seconds = 60
    probes = engine.probes.count("/health")
    eventually(lambda: engine.probes.count("/health") >= probes + 2)  # The first of them has timed out.
    assert coordinator.state(engine) == "serving"
    engine.health_seconds = engine.token_seconds = 0
    assert call.finish().text == engine.expected_text(COMPLETIONS, body, 600)
    assert len(engine.requests) == 1


def test_a_healthy_engine_that_fails_every_request_is_taken_out_and_probed_back(serve, vllm):
    failing, sound = vllm(), vllm()
    coordinator = serve(failing, sound, scheduler=ROUND_ROBIN)
    failing.script(Fault(times=math.inf, status=500))
    eventually(lambda: served(coordinator, sound) and coordinator.state(failing) == "tripped")
    failing.faults.clear()
    eventually(lambda: served(coordinator, sound).rank[0] == failing.id)


def test_a_failing_rank_is_taken_out_without_its_siblings(serve, vllm, model):
    engine = vllm(dp_size=4)
    coordinator = serve(engine, scheduler=ROUND_ROBIN, health={"breaker_seconds": 2})
    engine.script(Fault(times=math.inf, rank=2, status=500))

    def ranks():
        served(coordinator, engine)
        return {c["dp_rank"] for c in coordinator.explain({"model": model, "prompt": "Hello"})["candidates"]}

    eventually(lambda: ranks() == {0, 1, 3})
    assert coordinator.state(engine) == "serving"
    engine.faults.clear()
    eventually(lambda: served(coordinator, engine).rank[1] == 2)


def test_errors_never_remove_the_last_instance_and_retries_have_a_budget(serve, vllm, model, cleanup):
    engine = vllm(dp_size=2)
    coordinator = serve(engine, health={"breaker_seconds": 60})
    engine.script(Fault(times=math.inf, status=500))
    # Each front end has a budget that refills with time. One connection has only one of them to outrun.
    client = cleanup.enter_context(httpx.Client(base_url=coordinator.url, timeout=60, trust_env=False))

    def attempts():
        before = len(engine.requests)
        assert client.post(CHAT, json=request_body(CHAT, model, "Hello")).status_code == 500
        return len(engine.requests) - before

    assert attempts() == 2
    eventually(lambda: attempts() == 1, 120, 0)
    engine.faults.clear()
    serve(engine, retries={"budget_share": 100})  # Refills the budget for the tests that follow.
    for _ in range(20):
        served(coordinator, engine)
