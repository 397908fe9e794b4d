"""Requests reach the rank that holds their prefix, and the prediction is what the engine then reports."""

import base64
import json
import shutil

import pytest

from tests.support.client import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.waiting import eventually


def test_a_recording_of_real_vllm_gives_its_ids_and_cached_tokens(serve, vllm, vectors, model):
    engine = vllm(version="0.32.0", dp_size=2, block_size=32)
    coordinator = serve(engine)
    checked = 0
    for number, line in enumerate(map(json.loads, (vectors / "vllm_live.jsonl").read_text().splitlines())):
        if line["kind"] == "zmq":
            engine.publish(line["rank"], base64.b64decode(line["frames"][2]))
            # Events are applied in order, so a block of our own shows when the recorded ones have been.
            marker = [number] * 33
            engine.warm(line["rank"], marker)
            coordinator.wait_hits({"model": model, "prompt": marker}, {(engine.id, line["rank"]): 32})
        elif line["kind"] == "request":
            explained = coordinator.explain(line["body"] | {"model": model}, token_ids=True)
            cached = {candidate["dp_rank"]: candidate["cached_tokens"] for candidate in explained["candidates"]}
            assert explained["token_ids"] == line["prompt_token_ids"], line["note"]
            assert cached[line["rank"]] == line["cached_tokens"], line["note"]
            checked += 1
    assert checked == 49


def test_the_engine_url_alone_is_enough(vllm, model):
    engine = vllm(dp_size=4, block_size=32)
    body = request_body(CHAT, model, prose(200))
    engine.warm(3, engine.prompt_ids("chat", body))
    with Coordinator(flags=["--engine", engine.url]) as coordinator:
        coordinator.wait_serving(engine).wait_hits(body, {(engine.id, 3): 224})
        reply = coordinator.post(CHAT, body)
        assert (reply.rank, reply.predicted, reply.reported) == ((engine.id, 3), 224, 224)
        listed = coordinator.open("/v1/models", None, method="GET").finish().documents[0]
        assert [card["id"] for card in listed["data"]] == [model]


def test_a_repeated_system_message_hits_and_is_counted(serve, vllm, model):
    coordinator = serve(vllm(dp_size=4), vllm(dp_size=4))
    system = {"role": "system", "content": prose(500)}
    bodies = [{"model": model, "messages": [system, {"role": "user", "content": text}]} for text in ("One", "Two")]
    first = coordinator.post(CHAT, bodies[0])
    eventually(lambda: coordinator.hits(bodies[1]))
    second = coordinator.post(CHAT, bodies[1], {"x-request-id": "the-second-chat"})
    assert (second.rank, second.reason, second.predicted, second.reported) == (first.rank, "cache_hit", 496, 496)
    assert second.headers["x-request-id"] == "the-second-chat"

    eventually(lambda: coordinator.metric("requests_total", model=model, route=CHAT, status="200") == 2)
    assert coordinator.metric("prompt_tokens_total", model=model) == 2 * first.usage["prompt_tokens"]
    assert coordinator.metric("predicted_cached_tokens_total", model=model) == 496
    assert coordinator.metric("reported_cached_tokens_total", model=model) == 496
    assert coordinator.metric("placements_total", model=model, reason="cache_hit") == 1
    assert coordinator.metric("cache_misses_total", model=model, cause="new_prefix") >= 1
    assert eventually(lambda: coordinator.log().count("the-second-chat")) == 1
    assert system["content"][:40] not in coordinator.log()


@pytest.mark.parametrize(
    ("kind", "version", "path"),
    [
        ("vllm", "0.35.0", RESPONSES),
        ("vllm", "0.35.0", MESSAGES),
        ("vllm", "0.18.0", CHAT),
        ("sglang", "1.0.1", GENERATE),
        ("sglang", "0.5.9", CHAT),
    ],
)
def test_each_route_is_pinned_in_its_engines_way(serve, request, model, kind, version, path):
    engine = request.getfixturevalue(kind)(version=version, dp_size=4)
    coordinator = serve(engine)
    body = request_body(path, model, prose(100), stream=True)
    ids = engine.prompt_ids(engine.routes[path], body)
    engine.warm(2, ids)
    eventually(lambda: coordinator.hits({"model": model, "prompt": ids}))
    reply = coordinator.post(path, body)
    assert reply.text == engine.expected_text(path, body, 4)
    assert (engine.requests[0].rank, engine.requests[0].pinned) == (2, True)
    assert reply.predicted == engine.requests[0].cached_tokens > 0
    eventually(lambda: coordinator.metric("reported_cached_tokens_total", model=model) == reply.predicted)


def test_tools_and_template_arguments_change_the_ids(serve, vllm, smol_tokenizer, tmp_path, model):
    folder = shutil.copytree(smol_tokenizer, tmp_path / "tokenizer")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = "{{ mood }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}|"
    settings["chat_template"] += "{% for m in messages %}{{ m.content }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    engine = vllm(folder)
    coordinator = serve(engine)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    for more, text in [
        ({}, "|Hi"),
        ({"tools": tools}, "weather|Hi"),
        ({"chat_template_kwargs": {"mood": "x"}}, "x|Hi"),
    ]:
        ids = coordinator.explain(request_body(CHAT, model, "Hi", **more), token_ids=True)["token_ids"]
        assert ids == engine.language_model.renderer.encode_text(text, False)


@pytest.mark.parametrize(("kind", "version"), [("vllm", "0.35.0"), ("sglang", "1.0.1")])
def test_no_hit_crosses_between_plain_adapter_and_salt(serve, request, model, kind, version):
    engine = request.getfixturevalue(kind)(version=version, dp_size=3, adapters=("x",))
    coordinator = serve(engine)
    plain = request_body(COMPLETIONS, model, prose(100))
    for body in (plain, plain | {"model": "x"}, plain | {"cache_salt": "x"}):
        assert coordinator.hits(body) == {}
        first = coordinator.post(COMPLETIONS, body)
        assert (first.predicted, first.reported) == (0, 0)
        coordinator.wait_hits(body, {first.rank: 96})
        again = coordinator.post(COMPLETIONS, body)
        assert (again.rank, again.predicted, again.reported) == (first.rank, 96, 96)


@pytest.mark.parametrize(
    ("scheduler", "follows_cache"),
    [
        ({"policy": "kv_cache_affinity"}, True),
        ({"policy": "kv_cache_affinity", "kv_affinity": {"mode": "load_gated", "load_gate_topn": 4}}, True),
        ({"policy": "round_robin"}, False),
    ],
)
def test_the_other_policies_can_be_chosen(serve, vllm, model, scheduler, follows_cache):
    engine = vllm(dp_size=4)
    coordinator = serve(engine, scheduler=scheduler)
    body = request_body(COMPLETIONS, model, list(range(1, 200)))
    engine.warm(2, body["prompt"])
    coordinator.wait_hits(body, {(engine.id, 2): 192})
    ranks = {coordinator.post(COMPLETIONS, body).rank[1] for _ in range(4)}
    assert ranks == ({2} if follows_cache else {0, 1, 2, 3})


def test_two_models_share_neither_engines_nor_blocks(serve, vllm, model):
    ours, other = vllm(), vllm(model="other")
    coordinator = serve(ours, other, models=[model_of(ours), model_of(other)])
    body = request_body(COMPLETIONS, model, list(range(1, 200)))
    assert coordinator.post(COMPLETIONS, body).rank[0] == ours.id
    coordinator.wait_hits(body, {(ours.id, 0): 192})
    reply = coordinator.post(COMPLETIONS, body | {"model": "other"})
    assert (reply.rank[0], reply.predicted) == (other.id, 0)


def test_a_burst_with_one_new_prefix_shares_its_prefill(serve, vllm, model):
    engine = vllm(dp_size=8)
    coordinator = serve(engine)
    engine.script(Fault(hold_at=0))
    prefix = prose(4000)
    calls = [coordinator.open(COMPLETIONS, request_body(COMPLETIONS, model, f"{prefix} 0", stream=True))]
    eventually(lambda: engine.open_requests)
    calls += [coordinator.open(COMPLETIONS, request_body(COMPLETIONS, model, f"{prefix} {n}")) for n in range(1, 6)]
    eventually(lambda: len(engine.requests) - 1 + coordinator.metric("open_requests") >= 6)
    engine.release()
    assert len({call.finish().rank for call in calls}) == 1
    assert all(call.predicted >= 3984 for call in calls[1:])


@pytest.mark.parametrize(("version", "path"), [("0.11.0", COMPLETIONS), ("0.32.0", RESPONSES)])
def test_an_instance_that_cannot_be_pinned_is_scored_by_its_best_rank(serve, vllm, model, version, path):
    many_short, one_long = vllm(version=version, dp_size=4), vllm(version=version, dp_size=4)
    coordinator = serve(many_short, one_long)
    body = request_body(path, model, prose(400))
    ids = one_long.prompt_ids(one_long.routes[path], body)
    for rank in range(4):
        many_short.warm(rank, ids[:160])
    one_long.warm(3, ids[:320])
    eventually(lambda: {160, 320} == set(coordinator.hits({"model": model, "prompt": ids}).values()))
    assert coordinator.post(path, body).headers["x-kv-instance"] == one_long.id
    assert "x-data-parallel-rank" not in one_long.requests[0].headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_id_returns_to_the_instance_that_holds_it(serve, vllm, model, stream):
    coordinator = serve(vllm(), vllm(), vllm(), scheduler={"policy": "round_robin"})
    reply = first = coordinator.post(RESPONSES, request_body(RESPONSES, model, "Hello", stream=stream))
    for _ in range(8):
        previous = reply.documents[0].get("response", reply.documents[0])["id"]
        body = request_body(RESPONSES, model, "Go on", stream=stream, previous_response_id=previous)
        reply = coordinator.post(RESPONSES, body)
        assert (reply.status, reply.rank) == (200, first.rank)


def test_the_engines_tokenizer_is_used_when_ours_disagrees(serve, vllm, dsv4_tokenizer, model):
    engine = vllm(dp_size=4)
    coordinator = serve(engine, models=[model_of(engine, tokenizer=str(dsv4_tokenizer))])
    body = request_body(CHAT, model, prose(100))
    ids = engine.prompt_ids("chat", body)
    engine.warm(3, ids)
    coordinator.wait_hits(body, {(engine.id, 3): 128})
    reply = coordinator.post(CHAT, body)
    assert (reply.rank, reply.predicted, reply.reported) == ((engine.id, 3), 128, 128)
    assert [line for line in coordinator.warnings(engine) if "disagree" in line]


def test_requests_go_by_load_when_no_tokenizer_works(serve, vllm, tmp_path, model):
    engine = vllm(has_tokenize=False)
    coordinator = serve(engine, models=[model_of(engine, tokenizer=str(tmp_path))], wait=False)
    body = request_body(CHAT, model, prose(100))
    eventually(lambda: coordinator.probe("/readyz") == 200 and coordinator.post(CHAT, body).status == 200, 60)
    assert coordinator.post(CHAT, request_body(CHAT, model, prose(100))).reason == "no_tokens"
    assert coordinator.metric("fallbacks_total") > 0
