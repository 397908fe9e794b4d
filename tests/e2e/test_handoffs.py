"""Prefill/decode fleets, against stand-ins that refuse what the real engines refuse."""

import math

import pytest

from tests.support.client import CHAT, COMPLETIONS, Call, prose, request_body
from tests.support.exchange import Fault
from tests.support.handoffs import HANDOFFS
from tests.support.serving import model_of
from tests.support.waiting import eventually

each_handoff = pytest.mark.parametrize("handoff", HANDOFFS)


@pytest.fixture
def half(vllm, sglang):
    def make(handoff, role, **options):
        return (sglang if handoff == "bootstrap" else vllm)(role=role, handoff=handoff, **options)

    return make


@pytest.fixture
def pair(half):
    return lambda handoff, **options: (half(handoff, "prefill", **options), half(handoff, "decode", **options))


@each_handoff
def test_the_cache_moves_from_the_rank_that_has_the_prefix(serve, pair, model, handoff):
    prefill, decode = pair(handoff, dp_size=4)
    coordinator = serve(prefill, decode)
    for path, stream, more in [
        (COMPLETIONS, False, {}),
        (COMPLETIONS, True, {"min_tokens": 5}),
        (CHAT, False, {"max_completion_tokens": 6}),
        (CHAT, True, {}),
    ]:
        body = request_body(path, model, prose(200), 6, stream, **more)
        prefill.warm(2, prefill.prompt_ids(prefill.routes[path], body)[:160])
        coordinator.wait_hits(body, {(prefill.id, 2): 160})
        reply = coordinator.post(path, body)
        assert reply.text == decode.expected_text(path, body, 6), reply
        assert (reply.rank, reply.predicted, reply.usage["completion_tokens"]) == ((prefill.id, 2), 160, 6)
        assert (prefill.requests[-1].rank, prefill.requests[-1].cached_tokens) == (2, 160)
        assert decode.requests[-1].pinned
    eventually(
        lambda: [(r.state, r.transferred) for r in prefill.requests + decode.requests] == [("finished", True)] * 8
    )
    eventually(lambda: coordinator.metric("reported_cached_tokens_total", model=model) == 4 * 160)


@pytest.mark.parametrize("handoff", ["bootstrap", "ascend_layerwise"])
def test_a_prefill_reply_that_comes_after_the_client_has_gone_is_still_counted(serve, pair, model, handoff):
    prefill, decode = pair(handoff)
    coordinator = serve(prefill, decode)
    body = request_body(COMPLETIONS, model, list(range(1, 70)))
    prefill.warm(0, body["prompt"][:64])
    prefill.script(Fault(hold_end=True))
    assert coordinator.post(COMPLETIONS, body).text == decode.expected_text(COMPLETIONS, body, 4)
    prefill.release()
    eventually(lambda: coordinator.metric("reported_cached_tokens_total", model=model) == 64)
    assert prefill.requests[0].state == "finished"


@each_handoff
@pytest.mark.parametrize("failing", ["prefill", "decode"])
def test_when_one_half_fails_the_other_is_cancelled_and_the_pair_retried(serve, pair, model, handoff, failing):
    prefill, decode = pair(handoff, dp_size=2)
    coordinator = serve(prefill, decode)
    broken = prefill if failing == "prefill" else decode
    broken.script(Fault(status=500, hold_at=0))
    body = request_body(CHAT, model, prose(50), stream=True)
    call = coordinator.open(CHAT, body)
    eventually(lambda: broken.open_requests)
    if handoff == "bootstrap":
        eventually(lambda: prefill.open_requests and decode.open_requests)
    broken.release()
    assert call.finish().text == decode.expected_text(CHAT, body, 4), call
    assert broken.requests[0].state == "rejected"
    assert decode.requests[-1].transferred
    eventually(lambda: not prefill.open_requests and not decode.open_requests)


@each_handoff
def test_a_refusal_by_prefill_is_relayed_and_frees_decode(serve, pair, model, handoff):
    prefill, decode = pair(handoff)
    coordinator = serve(prefill, decode)
    prefill.script(Fault(status=400))
    assert coordinator.post(CHAT, request_body(CHAT, model, "Hello", stream=True)).status == 400
    assert len(prefill.requests) == 1
    eventually(lambda: not decode.open_requests)


@each_handoff
def test_a_client_that_leaves_cancels_both_halves(serve, pair, model, handoff):
    prefill, decode = pair(handoff)
    coordinator = serve(prefill, decode)
    prefill.script(Fault(hold_at=0))
    call = coordinator.open(CHAT, request_body(CHAT, model, "Hello", stream=True))
    waiting = 2 if handoff in ("bootstrap", "ascend_layerwise") else 1
    eventually(lambda: len(prefill.open_requests + decode.open_requests) == waiting)
    call.leave()
    eventually(lambda: [received.state for received in prefill.requests + decode.requests] == ["aborted"] * waiting)


@each_handoff
def test_a_stream_survives_the_death_of_its_decode_instance(serve, half, model, handoff):
    prefill, *decodes = (half(handoff, role) for role in ("prefill", "decode", "decode"))
    coordinator = serve(prefill, *decodes)
    for decode in decodes:
        decode.script(Fault(hold_at=3))
    body = request_body(CHAT, model, prose(50), 10, stream=True)
    call = coordinator.open(CHAT, body).first_token()
    dying, surviving = sorted(decodes, key=lambda decode: not decode.requests)
    surviving.faults.clear()
    dying.kill()
    assert call.finish().text == prefill.expected_text(CHAT, body, 10), call
    assert surviving.requests[-1].transferred


def test_ascend_prefill_is_kept_from_stopping_on_its_first_token(serve, pair, model):
    prefill, decode = pair("ascend_pull")
    prefill.script(Fault(eos_at=0))
    assert serve(prefill, decode).post(CHAT, request_body(CHAT, model, "Hello")).status == 200
    assert decode.requests[0].transferred


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("stream", [False, True])
def test_a_recomputed_choice_is_run_again_with_the_text_so_far(serve, pair, model, path, stream):
    prefill, decode = pair("ascend_pull")
    decode.script(Fault(recompute_at=3), Fault(recompute_at=0), Fault(recompute_at=2))
    body = request_body(path, model, prose(50), 10, stream)
    reply = serve(prefill, decode).post(path, body)
    assert reply.text == decode.expected_text(path, body, 10), reply
    assert reply.finish_reasons == ["length"]
    assert b"recomputed" not in reply.raw
    assert len({document["id"] for document in reply.documents}) == 1
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (len(decode.requests[0].prompt_ids), 10)
    assert [received.transferred for received in decode.requests] == [True] * 4


def test_layerwise_callbacks_reach_the_front_end_that_holds_the_request_once(serve, pair, model):
    prefill, decode = pair("ascend_layerwise", dp_size=2)
    decode.half.repeats = 3
    coordinator = serve(prefill, decode)
    bodies = [request_body(CHAT, model, prose(20), stream=True) for _ in range(30)]
    # Clients may well reuse an id.
    calls = [coordinator.open(CHAT, body, {"x-request-id": "the-same"}) for body in bodies]
    assert [call.finish().text for call in calls] == [decode.expected_text(CHAT, body, 4) for body in bodies]
    assert len(prefill.requests) == len(decode.requests) == 30
    origins = {received.body["kv_transfer_params"]["metaserver"].split("/")[2] for received in decode.requests}
    assert len(origins) == 2, "both front ends took part"


def test_a_forged_or_stale_layerwise_callback_is_refused(serve, pair, model):
    prefill, decode = pair("ascend_layerwise")
    coordinator = serve(prefill, decode)
    body = request_body(CHAT, model, "Hello")
    coordinator.post(CHAT, body)
    url, stale, _ = eventually(lambda: decode.half.callbacks)[0]
    decode.script(Fault(hold_at=0))
    call = coordinator.open(CHAT, body, {"x-request-id": "chosen"})
    live_url = eventually(lambda: decode.open_requests)[0].body["kv_transfer_params"]["metaserver"]
    for target, offer in [
        (url, stale),
        (url, stale | {"request_id": "chatcmpl-chosen"}),
        (live_url, stale | {"request_id": "chatcmpl-another"}),
        (live_url, b"{"),
    ]:
        assert 400 <= Call(target, "/" + target.split("/", 3)[3], offer).finish().status < 500
    assert len(prefill.requests) == 1
    decode.release()
    assert call.finish().text == decode.expected_text(CHAT, body, 4)


@pytest.mark.parametrize("handoff", [*HANDOFFS, "none on vllm", "none on sglang"])
def test_a_client_cannot_inject_handoff_fields_or_pins(serve, pair, vllm, sglang, model, handoff):
    mixed = {"none on vllm": vllm, "none on sglang": sglang}
    engines = [mixed[handoff](dp_size=2)] if handoff in mixed else pair(handoff, dp_size=2)
    coordinator = serve(*engines)
    marks = ("injected", "31337")
    for fields in [
        {"kv_transfer_params": {"do_remote_prefill": True, "remote_engine_id": "injected"}},
        {"bootstrap_host": "injected", "bootstrap_port": 31337, "bootstrap_room": 31337},
        {"routed_dp_rank": 31337, "data_parallel_rank": 31337, "disagg_prefill_dp_rank": 31337},
        b'"\\u006bv_transfer_params":{"remote_engine_id":"injected"}',
        b'"routed_dp_rank":31337,"routed_dp_rank":31337',
        {},
    ]:
        if isinstance(fields, bytes):
            body = b'{"model":"%s","prompt":"Hello",%s}' % (model.encode(), fields)
        else:
            body = request_body(COMPLETIONS, model, "Hello", **fields)
        reply = coordinator.post(COMPLETIONS, body, {"X-Data-Parallel-Rank": "31337"})
        assert reply.status in ((200, 400) if fields else (200,)), reply
    for received in (received for engine in engines for received in engine.requests):
        values = [*received.body.values(), *received.headers.values()]
        assert not [value for value in values if str(value) in marks or "injected" in str(value)]
        assert received.state != "rejected"


def test_a_burst_spreads_over_the_decode_ranks(serve, half, model):
    prefill, *decodes = (half("nixl", role, dp_size=5) for role in ("prefill", "decode", "decode"))
    coordinator = serve(prefill, *decodes, scheduler={"skip_prefill": False})
    prefill.prefill_seconds = 0.3
    for decode in decodes:
        decode.script(Fault(times=math.inf, hold_at=1))
    calls = [coordinator.open(CHAT, request_body(CHAT, model, prose(60), stream=True)) for _ in range(50)]
    for call in calls:
        call.first_token()
    loads = [decode.running(rank) for decode in decodes for rank in range(5)]
    for call in calls:
        call.leave()
    assert sum(loads) == 50
    assert max(loads) - min(loads) <= 2, loads


def test_halves_are_paired_only_within_their_group(serve, pair, model):
    groups = {"a": pair("nixl"), "b": pair("nixl")}
    instances = [engine.config(group=name) for name, engines in groups.items() for engine in engines]
    engines = [*groups["a"], *groups["b"]]
    coordinator = serve(*engines, models=[model_of(*engines, instances=instances)], scheduler={"policy": "round_robin"})
    for _ in range(12):
        assert coordinator.post(CHAT, request_body(CHAT, model, prose(20))).status == 200
    for prefill, decode in groups.values():
        assert {r.body["kv_transfer_params"]["remote_engine_id"] for r in decode.requests} == {f"{prefill.id}_dp0"}


@pytest.mark.parametrize("lost", [0, 1], ids=["prefill", "decode"])
def test_mixed_instances_serve_when_a_role_has_none_left(serve, pair, sglang, model, lost):
    halves, mixed = pair("bootstrap"), sglang()
    coordinator = serve(*halves, mixed)
    halves[lost].kill()
    for _ in range(5):
        body = request_body(CHAT, model, prose(20), stream=True)
        assert coordinator.post(CHAT, body).text == mixed.expected_text(CHAT, body, 4)
    assert len(mixed.requests) == 5
    assert not [key for received in mixed.requests for key in received.body if key.startswith("bootstrap")]
    eventually(lambda: not halves[1 - lost].open_requests)
