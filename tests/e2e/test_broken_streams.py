"""A stream whose engine fails goes on elsewhere, or ends with an error event; it is never just cut."""

import math

import pytest

from tests.support.client import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import model_of
from tests.support.waiting import PATIENCE_SECONDS


def share_faults(engines, *faults):
    """Whichever engine takes the next request shows the next fault."""
    faults = list(faults)
    for engine in engines:
        engine.faults = faults


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("how", ["cut_at", "end_at", "error_at", "hold_at"])
def test_a_broken_stream_continues_as_one_reply(serve, vllm, model, path, how):
    engines = vllm(), vllm()
    coordinator = serve(*engines, timeouts={"between_tokens_seconds": PATIENCE_SECONDS})
    share_faults(engines, Fault(**{how: 5}))
    body = request_body(path, model, prose(50), 12, stream=True)
    reply = coordinator.post(path, body)

    assert (reply.error, reply.text) == (None, engines[0].expected_text(path, body, 12))
    assert len({(document["id"], document["object"]) for document in reply.documents}) == 1
    assert reply.finish_reasons == ["length"]
    assert reply.raw.endswith(b"data: [DONE]\n\n")
    assert reply.raw.count(b"[DONE]") == 1
    first, second = sorted((engine.requests[0] for engine in engines), key=lambda received: len(received.prompt_ids))
    assert (second.path, second.body["max_tokens"]) == (COMPLETIONS, 7)
    assert second.body["prompt"][:-5] == first.prompt_ids
    counts = [reply.usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")]
    assert counts == [len(first.prompt_ids), 12, len(first.prompt_ids) + 12]
    assert coordinator.metric("continued_streams_total", result="continued") == 1


def test_a_stream_can_break_twice_and_keeps_its_sampling_settings(serve, vllm, model):
    engines = vllm(), vllm(), vllm()
    share_faults(engines, Fault(cut_at=2), Fault(cut_at=3))
    settings = {"temperature": 0.25, "top_p": 0.5, "stop": ["NEVER"], "cache_salt": "tenant", "seed": 0}
    body = request_body(CHAT, model, prose(50), **settings) | {"stream": True, "max_completion_tokens": 9}
    del body["max_tokens"]
    reply = serve(*engines).post(CHAT, body)
    assert reply.text == engines[0].expected_text(CHAT, body, 9)
    assert not [document for document in reply.documents if document.get("usage")], "usage was not asked for"
    assert [settings.items() <= engine.requests[0].body.items() for engine in engines] == [True] * 3


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES, GENERATE])
def test_streams_of_the_other_apis_continue_in_their_own_shape(serve, sglang, model, path):
    engines = sglang(), sglang()
    share_faults(engines, Fault(cut_at=5))
    body = request_body(path, model, prose(50), 12, stream=True)
    reply = serve(*engines).post(path, body)
    assert (reply.error, reply.text) == (None, engines[0].expected_text(path, body, 12))
    last = reply.documents[-1]
    if path == MESSAGES:
        assert (last["type"], reply.usage["output_tokens"]) == ("message_stop", 12)
    elif path == RESPONSES:
        assert last["response"]["id"] == reply.documents[0]["response"]["id"]
        assert last["response"]["usage"]["output_tokens"] == 12
        assert last["response"]["output"][0]["content"][0]["text"] == reply.text
    else:
        assert last["meta_info"]["completion_tokens"] == 12


def test_a_stream_that_cannot_safely_continue_ends_with_an_error_event(serve, vllm, model):
    engines = vllm(), vllm()
    coordinator = serve(*engines, health={"breaker_failures": 100})
    cases = [{"n": 2}, {"response_format": {"type": "json_object"}}, {"logprobs": True}]
    for more in cases:
        share_faults(engines, Fault(cut_at=3))
        body = request_body(CHAT, model, prose(20), 8, stream=True, **more)
        reply = coordinator.post(CHAT, body)
        assert reply.text == engines[0].expected_text(CHAT, body, 3), more
        assert reply.documents[-1]["error"]["message"], more
    assert sum(len(engine.requests) for engine in engines) == len(cases)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_an_engine_that_parses_its_output_is_asked_for_the_rest_as_a_chat(serve, vllm, model, path):
    engines = vllm(), vllm()
    instances = [engine.config(output_parsers=True) for engine in engines]
    share_faults(engines, Fault(end_at=3))
    coordinator = serve(*engines, models=[model_of(*engines, instances=instances)])
    reply = coordinator.post(path, body := request_body(path, model, "Hello", 8, stream=True))
    assert (reply.error, reply.text) == (None, engines[0].expected_text(path, body, 8))
    assert sorted(engine.requests[0].path for engine in engines) == sorted([path, CHAT])


def test_a_stream_with_nowhere_to_go_ends_with_an_error_event(serve, vllm, model):
    engine = vllm()
    engine.script(Fault(times=math.inf, hold_at=2))
    call = serve(engine).open(CHAT, request_body(CHAT, model, "Hello", stream=True)).first_token()
    engine.kill()
    assert call.finish().documents[-1]["error"]["message"]
