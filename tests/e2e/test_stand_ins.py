"""The stand-ins must answer as the real engines do, or the other tests prove nothing."""

import json

import pytest

from tests.support.client import COMPLETIONS, Call, request_body
from tests.support.waiting import eventually


def test_the_vllm_stand_in_answers_recorded_requests_as_the_real_one_did(vllm, vectors):
    engine = vllm(model="smol", version="0.32.0", dp_size=2, block_size=32, max_model_len=1024)
    recorded = json.loads((vectors / "vllm_http.json").read_text())
    for name in [name for name in recorded if name.startswith(("chat", "completion", "error", "tokenize", "version"))]:
        request, real = recorded[name]["request"], recorded[name]
        ours = Call(engine.url, request["path"], request["body"], request["headers"], method=request["method"]).finish()
        assert ours.status == real["status"], name
        if name.endswith("stream"):
            assert ours.raw.count(b"data:") == real["body"].count("data:"), name
        elif name == "tokenize_chat":
            assert ours.documents[0]["tokens"] == json.loads(real["body"])["tokens"]


def test_a_nixl_lease_is_good_for_one_decoder_and_only_unchanged(vllm, model):
    prefill, decode = vllm(role="prefill"), vllm(role="decode")
    body = request_body(COMPLETIONS, model, "Hello")
    asking = body | {"kv_transfer_params": {"do_remote_decode": True}}
    assert Call(prefill.url, COMPLETIONS, asking).finish().status == 400
    leases = [Call(prefill.url, COMPLETIONS, asking | {"max_tokens": 1}).finish().documents[0] for _ in range(2)]
    good, altered = leases[0]["kv_transfer_params"], leases[1]["kv_transfer_params"] | {"tp_size": 2}
    replies = [Call(decode.url, COMPLETIONS, body | {"kv_transfer_params": p}).finish() for p in (good, good, altered)]
    assert [reply.status for reply in replies] == [200, 500, 500]


@pytest.mark.parametrize(("pin", "status"), [(2, 200), (1, 400)])
def test_bootstrap_halves_wait_for_each_other_and_the_pin_must_fit_the_room(sglang, model, pin, status):
    prefill, decode = sglang(role="prefill", dp_size=4), sglang(role="decode")
    body = request_body(COMPLETIONS, model, "Hello")
    assert Call(decode.url, COMPLETIONS, body).finish().status == 400
    body |= {"bootstrap_host": prefill.host, "bootstrap_port": prefill.bootstrap_port, "bootstrap_room": 6}
    waiting = Call(decode.url, COMPLETIONS, body)
    eventually(lambda: decode.open_requests)
    assert Call(prefill.url, COMPLETIONS, body | {"routed_dp_rank": pin}).finish().status == status
    assert decode.requests[-1].transferred == (status == 200)
    waiting.leave()
    eventually(lambda: not decode.open_requests)
