"""Requests that are unusual, or that reach for another tenant's data."""

import asyncio
import json
import math
import random
import time

import pytest

from coordinator.ipc.front_end import ExplainRequest
from coordinator.proxy.explain import explain
from coordinator.routing import paths
from coordinator.tokenizer.model import ModelTokenizer
from tests.proxy.wire import STREAM_HEAD, STREAMED, completion, token, whole

ANSWER = whole(completion("a", "stop"))
TENANTS = [{"name": name, "key": name, "cache_salt": f"{name}-salt"} for name in ("red", "blue")]
ODD = [None, True, -1, 10**30, 1.5, "", "x", "\ud800", [], [[]], [None], [-1], [10**30], ["a", 1], [{}], {}, {"a": []}]
ODD += [[{"role": role, "content": content}] for role in ("user", "\ud800", 3) for content in ("\ud800", "a", [{}], 3)]
FIELDS = """prompt messages input text input_ids system instructions tools tool_choice stream stream_options n
    max_tokens sampling_params cache_salt extra_key lora_path priority previous_response_id chat_template_kwargs suffix
    truncate_prompt_tokens add_special_tokens continue_final_message kv_transfer_params""".split()  # noqa: SIM905


def key(name):
    return {"x-api-key": name}


@pytest.mark.parametrize("token_source", ["local", "engine"])
async def test_fields_of_any_type_are_left_for_the_engine_to_judge(rig, caplog, token_source):
    await rig.start({"engine": "sglang", "token_source": token_source}, scheduler={"client_priority": True})
    chance = random.Random(0)
    good = {"prompt": "Hi", "text": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    bodies = [{name: value} for name in FIELDS[:5] for value in ODD]
    bodies += [good | {name: chance.choice(ODD) for name in chance.sample(FIELDS, 3)} for _ in range(150)]
    path_of = dict(zip(FIELDS, paths.GENERATION, strict=False)) | {"text": "/generate", "input_ids": "/generate"}
    for body in bodies:
        path = path_of[next(iter(body))] if len(body) == 1 else chance.choice([*paths.GENERATION])
        rig.scripts = [ANSWER] * 3
        raw = json.dumps(body).encode()
        assert (await rig.client.post(path, content=raw)).status_code == 200, (path, body)
        assert (await explain(rig.proxy.core, ExplainRequest(0, raw))).status == 200, body
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_fault_in_the_tokenizer_costs_only_affinity_and_logs_no_prompt(rig, monkeypatch, caplog):
    async def fail(self, route, body, *_, **__):
        raise KeyError(body["prompt"])

    monkeypatch.setattr(ModelTokenizer, "encode_async", fail)
    await rig.start()
    rig.scripts = [ANSWER]
    reply = await rig.client.post("/v1/completions", json={"prompt": "private"})
    assert (reply.status_code, reply.headers["x-kv-reason"]) == (200, "no_tokens")
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text


async def test_a_route_that_no_engine_has_is_not_an_outage(rig):
    await rig.start()
    reply = await rig.client.post("/generate", json={"text": "Hello"})
    assert (reply.status_code, reply.headers.get("retry-after")) == (404, None)


async def test_huge_names_do_not_reach_the_conductor(rig):
    await rig.start()
    rig.delayed = []
    names = dict.fromkeys(("lora_path", "cache_salt", "extra_key"), "x" * 100_000)
    call = asyncio.create_task(rig.client.post("/v1/completions", json=STREAMED | names))
    await rig.until(lambda: rig.delayed)
    call.cancel()
    assert len(repr(rig.delayed[0][1])) < 10_000


async def test_a_form_content_type_does_not_carry_json_past_the_editor(rig):
    await rig.start(api_keys=TENANTS)
    rig.scripts = [ANSWER]
    headers = [("content-type", "application/json"), ("content-type", "multipart/form-data"), ("x-api-key", "red")]
    await rig.client.post("/v1/embeddings", content=b'{"input": "a", "routed_dp_rank": 1}', headers=headers)
    assert rig.requests == [{"input": "a", "cache_salt": "red-salt"}]


async def test_a_stranger_cannot_upload_to_the_health_route(rig):
    async def in_chunks():
        yield b"x"

    await rig.start(api_keys=TENANTS)
    for content, status in ((None, 200), (b"x", 401), (in_chunks(), 401)):
        assert (await rig.client.request("GET", "/health", content=content)).status_code == status


async def test_a_stalled_upload_is_not_logged_as_ending_in_the_future(rig):
    await rig.start()
    _, writer = await asyncio.open_connection(rig.client.base_url.host, rig.client.base_url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 2\r\n\r\n{")
    await rig.until(lambda: rig.http.held_bytes)
    await asyncio.sleep(0.2)
    rig.http.sweep(math.inf)
    record = rig.last_record()
    writer.close()
    assert record.status == 408
    assert record.started_at + sum(record.seconds.values()) < time.time() + 0.05


async def test_the_prefill_of_one_token_asks_for_no_more_as_its_minimum(rig):
    await rig.start(*({"engine": "npu_worker", "role": role} for role in ("prefill", "decode")))
    rig.scripts = [ANSWER] * 2
    sampling = {"min_new_tokens": 5, "max_new_tokens": 9}
    await rig.client.post("/generate", json={"text": "Hi", "sampling_params": sampling})
    assert [each["sampling_params"] for each in rig.requests] == [dict.fromkeys(sampling, 1), sampling]


async def test_a_stored_response_is_its_tenants_alone(rig):
    await rig.start(api_keys=[*TENANTS, {"name": "plain", "key": "plain"}, TENANTS[0] | {"name": "new", "key": "new"}])
    rig.scripts = [whole({"id": "resp_1"})] * 9
    await rig.client.post("/v1/responses", json={"input": "Hi"}, headers=key("red"))
    follow_up = {"input": "Say it again", "previous_response_id": "resp_1"}
    for name, status in (("blue", 404), ("plain", 404), ("red", 200), ("new", 200)):
        assert (await rig.client.get("/v1/responses/resp_1", headers=key(name))).status_code == status
        assert (await rig.client.post("/v1/responses", json=follow_up, headers=key(name))).status_code == status


@pytest.mark.parametrize(("version", "shown"), [("0.16.0", False), ("0.17.0", True)])
async def test_tenants_are_told_of_hits_only_where_events_show_salts(rig, version, shown):
    await rig.start({"version": version}, api_keys=TENANTS)
    rig.scripts = [ANSWER]
    headers = (await rig.client.post("/v1/completions", json={"prompt": "Hi"}, headers=key("red"))).headers
    assert headers["x-kv-instance"] == "a"
    assert ("x-kv-predicted-cached-tokens" in headers, "x-kv-reason" in headers) == (shown, shown)


async def test_without_a_conductor_a_prefill_stops_counting_at_its_first_token(rig):
    await rig.start({}, conductor=False)
    rig.scripts = [[STREAM_HEAD, token("a")]]
    async with rig.client.stream("POST", "/v1/completions", json=STREAMED | {"prompt": [1] * 5000}):
        load = rig.proxy.core.conductor.fallback.scheduler._scheduler.rank_load(("a", 0), time.monotonic())
    assert (load.in_flight, load.prefill_tokens) == (1, 0)
