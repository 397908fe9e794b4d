"""The stand-ins must answer as the real engines do, or the other tests prove nothing."""

import itertools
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


MEANINGFUL = {"type", "object", "role", "status", "reason", "finish_reason", "stop_reason"}
COUNTS = {"prompt_tokens", "input_tokens", "cached_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"}


def fields(value, path=()):
    """Every value that is not null, by its path; the items of a list share one."""
    if isinstance(value, dict):
        return {key: leaf for name, each in value.items() for key, leaf in fields(each, (*path, name)).items()}
    if isinstance(value, list):
        return {key: leaf for each in value for key, leaf in fields(each, path).items()}
    return {} if value is None else {path: value}


def matters(path):
    return path[-1] in MEANINGFUL | COUNTS and "format" not in path  # That only repeats a setting of the request.


def outline(documents):
    """What each event is and what it counts. How many events carry text depends on the model, so runs are merged."""
    kept = [{path: leaf for path, leaf in fields(each).items() if matters(path)} for each in documents]
    return [event for event, _ in itertools.groupby(kept)]


def shape(documents):
    return {(path, type(leaf)) for path, leaf in fields(documents).items()}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_stand_in_has_the_events_counts_and_fields_of_the_real_engine(request, vectors, kind):
    recorded = [json.loads(line) for line in (vectors / f"{kind}_replies.jsonl").read_bytes().splitlines()]
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "block_size": 32, "max_model_len": 4096}
    engine = request.getfixturevalue(kind)(version=recorded[0]["version"], **settings)
    for real in recorded:
        name, path, body = real["name"], real["path"], real["body"]
        ours = Call(engine.url, path, body, method="POST" if body else "GET").finish()
        assert ours.status == real["status"], (name, path)
        events = [line[5:] for line in real["reply"].split("\n") if line.startswith("data: {")]
        theirs = [json.loads(text) for text in events or [real["reply"]]]
        assert ours.raw.endswith(b"[DONE]\n\n") == real["reply"].endswith("[DONE]\n\n"), (name, path)
        assert shape(ours.documents) - shape(theirs) == set(), (name, path)
        if name.startswith(("cold", "warm")):
            assert outline(ours.documents) == outline(theirs), (name, path)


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
    pins = {"routed_dp_rank": pin, "disagg_prefill_dp_rank": pin}
    assert Call(prefill.url, COMPLETIONS, body | pins).finish().status == status
    assert decode.requests[-1].transferred == (status == 200)
    waiting.leave()
    eventually(lambda: not decode.open_requests)
