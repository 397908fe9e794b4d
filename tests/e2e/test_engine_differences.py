"""A request means the same on every engine and release, or is refused with the reason."""

import pytest

from tests.support.client import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, prose, request_body
from tests.support.waiting import eventually

KEYS = [{"name": name, "key": name, "cache_salt": salt} for name, salt in [("a", "team/a@x"), ("b", "b"), ("b2", "b2")]]


def as_tenant(name):
    return {"authorization": f"Bearer {name}"}


def assert_refused(reply, words):
    assert reply.status == 400, reply
    assert words in reply.raw.decode()


@pytest.mark.parametrize(
    ("kind", "version", "isolated", "refused"),
    [
        ("sglang", "0.5.17", [COMPLETIONS, RESPONSES, GENERATE], [MESSAGES, "/v1/embeddings"]),
        ("sglang", "1.0.1", [MESSAGES, GENERATE], []),
        ("vllm", "0.26.0", [CHAT], [MESSAGES]),
        ("vllm", "0.35.0", [MESSAGES, COMPLETIONS], []),
    ],
)
def test_no_tenant_hits_anothers_prompt(request, serve, model, kind, version, isolated, refused):
    engine = request.getfixturevalue(kind)(version=version)
    coordinator = serve(engine, api_keys=KEYS)
    for path in isolated:
        body, hits = request_body(path, model, prose(100)), []
        # Joined to the salt of b, this extra key would spell that of b2.
        for name, more in [("a", {}), ("b2", {}), ("b", {"extra_key": "2"}), ("b", {}), ("a", {})]:
            assert coordinator.post(path, body | more, as_tenant(name)).status == 200
            hits.append(engine.requests[-1].cached_tokens > 0)
        assert hits == [False, False, False, False, True], path
    served = len(engine.requests)
    for path in refused:
        body = request_body(MESSAGES, model, "Hello") if path == MESSAGES else {"input": "Hello"}
        assert_refused(coordinator.post(path, body, as_tenant("a")), "ignores cache_salt")
    assert len(engine.requests) == served
    assert coordinator.post("/tokenize", {"prompt": "Hello"}, as_tenant("a")).status == 200


def test_a_pair_refuses_a_salt_that_only_its_prefill_instance_would_ignore(serve, sglang, model):
    halves = [sglang(role=role, version="0.5.23") for role in ("prefill", "decode")]
    coordinator = serve(*halves, api_keys=KEYS)
    reply = coordinator.post(MESSAGES, request_body(MESSAGES, model, "Hello"), as_tenant("a"))
    assert_refused(reply, "ignores cache_salt")
    assert coordinator.post(CHAT, request_body(CHAT, model, "Hello"), as_tenant("a")).status == 200


def test_in_a_rollout_a_salted_request_goes_to_the_release_that_obeys_it(serve, vllm, model):
    old, new = vllm(version="0.26.0"), vllm()
    coordinator = serve(old, new, scheduler={"policy": "round_robin"})
    for _ in range(4):
        assert coordinator.post(MESSAGES, request_body(MESSAGES, model, "Hello", cache_salt="s")).status == 200
    assert (len(old.requests), len(new.requests)) == (0, 4)


@pytest.mark.parametrize(("kind", "paths"), [("sglang", [CHAT, MESSAGES, GENERATE]), ("vllm", [CHAT, RESPONSES])])
def test_an_adapter_is_applied_however_the_client_names_it(request, serve, model, kind, paths):
    engine = request.getfixturevalue(kind)(adapters=("sql",))
    coordinator = serve(engine)
    for path in paths:
        for naming in ({"model": "sql"}, {"model": f"{model}:sql"}, {"lora_path": "sql"}):
            assert coordinator.post(path, request_body(path, model, "Hello") | naming).status == 200
            assert engine.requests[-1].adapter == "sql", (path, naming)
    if kind == "sglang":
        assert_refused(coordinator.post(RESPONSES, request_body(RESPONSES, "sql", "Hello")), "ignores adapters")


def test_requests_that_bypass_the_cache_erase_nothing(serve, sglang, model):
    engine = sglang()
    coordinator = serve(engine)
    ids = list(range(1, 101))
    engine.warm(0, ids)
    plain = request_body(COMPLETIONS, model, ids)
    coordinator.wait_hits(plain, {(engine.id, 0): 96})
    scored = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0}
    for path, body in [(COMPLETIONS, plain | {"echo": True, "logprobs": 1}), (GENERATE, scored)] * 4:
        assert coordinator.post(path, body).predicted == engine.requests[-1].cached_tokens == 0
    eventually(lambda: coordinator.in_flight(engine) == 0)
    assert coordinator.hits(plain) == {(engine.id, 0): 96}
    assert coordinator.hits(scored | {"logprob_start_len": 40}) == {(engine.id, 0): 32}


def test_a_route_that_cannot_be_pinned_says_so(serve, sglang, model):
    engine = sglang(version="0.5.19", dp_size=2)
    coordinator = serve(engine)
    for path, reason in [(RESPONSES, "unpinned"), (COMPLETIONS, "cold")]:
        body = request_body(path, model, prose(50))
        assert coordinator.explain(body)["reason"] == coordinator.post(path, body).headers["x-kv-reason"] == reason
    (report,) = coordinator.admin.post("/doctor").json()["instances"]
    (finding,) = (each for each in report["findings"] if each.get("cause") == "route_unpinned")
    assert (finding["status"], RESPONSES in finding["message"], CHAT in finding["message"]) == ("warning", True, False)


@pytest.mark.parametrize("handoff", ["nixl", "ascend_layerwise"])
def test_a_vllm_decode_instance_computes_alone_what_cannot_be_split(serve, vllm, model, handoff):
    prefill, decode = (vllm(role=role, handoff=handoff) for role in ("prefill", "decode"))
    coordinator = serve(prefill, decode)
    for more in ({"n": 2}, {"use_beam_search": True}, {"echo": True, "logprobs": 0}, {"prompt": ["a", "b"]}):
        reply = coordinator.post(COMPLETIONS, request_body(COMPLETIONS, model, prose(50)) | more)
        assert (reply.status, reply.rank) == (200, (decode.id, 0)), more
    assert not prefill.requests
    body = request_body(RESPONSES, model, prose(50), request_id="mine")
    assert coordinator.post(RESPONSES, body).text == decode.expected_text(RESPONSES, body, 4)
    assert decode.requests[-1].transferred


def test_what_an_sglang_pair_cannot_split_needs_a_mixed_instance(serve, sglang, model):
    halves = [sglang(role=role, version="0.5.21") for role in ("prefill", "decode")]
    cases = [(CHAT, request_body(CHAT, model, "Hello", n=2)), (MESSAGES, request_body(MESSAGES, model, "Hello"))]
    coordinator = serve(*halves)
    for path, body in cases:
        assert_refused(coordinator.post(path, body), "cannot split")
    serve(*halves, mixed := sglang())
    for path, body in cases:
        assert coordinator.post(path, body).rank == (mixed.id, 0)
    assert not any(half.requests for half in halves)


def test_a_client_cannot_set_what_only_the_router_may(serve, sglang, model):
    engine = sglang()
    more = {"kv_hints": {"source": "x"}, "vllm_xargs": {"kv_cache_report_mode": "full", "mine": 1}}
    headers = {"X-Override-Routed-DP-Rank": "1", "x-override-priority": "-9", "x-mine": "1"}
    assert serve(engine).post(CHAT, request_body(CHAT, model, "Hello", **more), headers).status == 200
    (received,) = engine.requests
    assert (received.body.get("kv_hints"), received.body["vllm_xargs"]) == (None, {"mine": 1})
    assert [name for name in received.headers if name.startswith(("x-override", "x-mine"))] == ["x-mine"]
