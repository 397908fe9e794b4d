"""Holding a model, clearing its caches, and waiting for its first instance."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from coordinator import Router, RoutingError
from tests.support.client import CHAT, Call, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.traffic import Traffic
from tests.support.waiting import eventually

BODY = request_body(CHAT, "model", prose(100, "own"), stream=True)


@pytest.fixture
def control(shared_coordinator):
    def post(action, **parameters):
        return shared_coordinator.admin.post(f"/models/model/{action}", params=parameters)

    yield post
    post("resume")


def message(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def test_a_hold_answers_when_the_engines_are_idle_and_requests_wait_until_it_is_lifted(serve, vllm, control):
    engine, other = vllm(), vllm(model="other")
    coordinator = serve(engine, other, models=[model_of(engine), model_of(other)])
    engine.script(Fault(hold_at=2))
    running = coordinator.open(CHAT, BODY).first_token()
    assert "requests still open after 0 s: 1; model stays held" in message(control("hold", wait_seconds=0), 409)
    with ThreadPoolExecutor() as pool:
        holding = pool.submit(control, "hold")
        waiting = [coordinator.open(CHAT, BODY) for _ in range(4)]
        eventually(lambda: coordinator.metric("waiting_requests", model="model") == 4)
        assert coordinator.post(CHAT, BODY | {"model": "other"}).status == 200
        assert not holding.done()
        engine.release()
        assert holding.result().status_code == running.finish().status == 200
    assert (len(engine.requests), coordinator.metric("model_held")) == (1, 1)
    assert control("resume").status_code == 200
    assert {call.finish().text for call in waiting} == {running.text}
    assert coordinator.metric("model_held") == 0


def test_a_hold_ends_by_itself_and_no_request_waits_past_the_queues_limits(serve, vllm, control):
    coordinator = serve(engine := vllm())
    assert control("hold", seconds=0.3).status_code == coordinator.post(CHAT, BODY).status == 200
    assert control("hold").status_code == 200
    for limits, status in (({"max_queue_seconds": 0.1}, 503), ({"max_queue_length": 0}, 429)):
        serve(engine, scheduler=limits, wait=False).sync(engine.id)
        reply = coordinator.post(CHAT, BODY)
        assert reply.status == status and reply.headers["retry-after"]
        assert "is held by an operator" in reply.error["error"]["message"]
    assert len(engine.requests) == 1


async def test_a_hold_waits_for_and_stops_the_requests_of_another_replica(vllm, tmp_path):
    settings = {"models": [model_of(engine := vllm())], "scheduler": {"max_queue_seconds": 0.1}}
    with Coordinator(**settings) as coordinator:
        conductor = coordinator.wait_serving(engine).samples("conductor_up")[0].labels["conductor"]
        (file := tmp_path / "fleet.yaml").write_text(yaml.safe_dump(settings | {"conductor": {"urls": [conductor]}}))

        async def control(action):
            return await asyncio.to_thread(coordinator.admin.post, f"/models/model/{action}")

        async with Router(config=file) as router:
            async with router.route(BODY):
                assert "still open after 0 s: 1" in message(await control("hold?wait_seconds=0"), 409)
            assert (await control("hold")).status_code == 200
            with pytest.raises(RoutingError, match="held by an operator"):
                async with router.route(BODY):
                    pass


def test_one_call_clears_every_engine_under_traffic(serve, vllm, sglang, control):
    engines = [vllm(dev_mode=True, dp_size=2), sglang()]
    coordinator = serve(*engines)
    for engine in engines:
        engine.token_seconds = 0.002
        engine.warm(0, engine.prompt_ids("chat", BODY))
    eventually(lambda: len(coordinator.hits(BODY)) == 2)
    with Traffic(coordinator, *engines, clients=1) as traffic:
        traffic.wait_for(3)
        reply = control("clear-cache")
        traffic.wait_for(3)
    assert reply.status_code == 200
    assert reply.json() == {"instances": [{"id": each.id, "cleared": True, "error": None} for each in engines]}
    assert [each.caches[0].cached_tokens(each.prompt_ids("chat", BODY)) <= 32 for each in engines] == [True, True]
    assert max(coordinator.hits(BODY).values(), default=0) <= 32, "only the template's start, which the traffic shares"


def test_each_engine_that_refuses_is_named_with_its_reason_and_a_hold_outlasts_the_call(serve, vllm, sglang, control):
    willing, closed, busy_vllm, busy_sglang = vllm(dev_mode=True), vllm(), vllm(dev_mode=True), sglang()
    coordinator = serve(willing, closed, busy_vllm, busy_sglang)
    direct = []
    for engine in (busy_vllm, busy_sglang):
        engine.script(Fault(hold_at=2))
        direct.append(Call(engine.url, CHAT, BODY).first_token())
    control("hold")
    reply = control("clear-cache", wait_seconds=0)
    assert message(reply, 409).startswith(f"3 of 4 instances did not clear their cache. {closed.id}: it has no /reset")
    errors = {each["id"]: each["error"] for each in reply.json()["instances"]}
    assert errors[willing.id] is None
    assert "VLLM_SERVER_DEV_MODE=1" in errors[closed.id]
    assert "still in use" in errors[busy_vllm.id] and "running or waiting" in errors[busy_sglang.id]
    assert coordinator.metric("model_held") == 1

    with ThreadPoolExecutor() as pool:
        asked = busy_sglang.probes.count("/flush_cache")
        clearing = pool.submit(control, "clear-cache")
        eventually(lambda: busy_sglang.probes.count("/flush_cache") > asked + 1)
        assert "being cleared already" in message(control("clear-cache"), 409)
        for engine, call in zip((busy_vllm, busy_sglang), direct, strict=True):
            engine.release()
            call.finish()
        assert message(clearing.result(), 409).startswith("1 of 4")


def test_bad_calls_name_their_fault_and_hold_nothing(serve, vllm, control):
    coordinator = serve(vllm())
    assert "these do: model" in message(coordinator.admin.post("/models/org/other/hold"), 404)
    for seconds in (0, -1, 3601, "nan", "soon"):
        assert message(control("hold", seconds=seconds), 400).startswith("seconds:")
    assert "takes seconds and wait_seconds" in message(control("hold", second=5), 400)
    assert "takes no body" in message(coordinator.admin.post("/models/model/hold", json={"seconds": 5}), 400)
    assert coordinator.metric("model_held") == 0


def test_a_request_waits_for_a_models_first_instance_and_asks_for_one(serve, vllm, smol_tokenizer):
    def model(name, seconds):
        return {"name": name, "tokenizer": str(smol_tokenizer), "autoscaling": {"wait_seconds": seconds}}

    engine = vllm(model="patient")
    coordinator = serve(engine, wait=False, models=[model("patient", 60), model("hasty", 0.1), model("plain", 0)])
    eventually(lambda: coordinator.probe("/readyz") == 200)
    eventually(lambda: [each.value for each in coordinator.samples("desired_instances", role="mixed")] == [0, 0, 1])
    eventually(lambda: coordinator.open("/health", None, method="GET").finish().status == 200)
    for name in ("hasty", "plain"):
        reply = coordinator.post(CHAT, BODY | {"model": name})
        assert (reply.status, reply.error["error"]["code"]) == (503, "no_instance")
        eventually(lambda name=name: coordinator.metric("desired_instances", model=name, role="mixed") == 1)

    call = coordinator.open(CHAT, BODY | {"model": "patient"})
    eventually(lambda: coordinator.metric("waiting_requests", model="patient") == 1)
    assert coordinator.metric("desired_instances", model="patient", role="mixed") == 1
    coordinator.admin.post("/instances", json=engine.config()).raise_for_status()
    try:
        assert call.finish().text == engine.expected_text(CHAT, BODY, 4)
        assert [each.labels["role"] for each in coordinator.samples("desired_instances", model="patient")] == ["mixed"]
    finally:
        coordinator.admin.delete(f"/instances/{engine.id}")
