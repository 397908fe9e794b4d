"""Bytes, connections and load on their way between a client and an engine."""

import itertools
import json
import math
import operator
import time

import anthropic
import openai
import pytest

from tests.support.client import CHAT, COMPLETIONS, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import model_of
from tests.support.waiting import PATIENCE_SECONDS, eventually


def odd_body(model):
    return (
        b'{ "zeta":[1.10,1e3 ], "big": 12345678901234567890,\n'
        b' "prompt":"caf\\u00e9 \xc3\xa9", "model":"%s","a":{"z":1,"b":2}}' % model.encode()
    )


def test_both_bodies_pass_unchanged(serve, vllm, model):
    engine = vllm(dp_size=2)
    reply = serve(engine).post(COMPLETIONS, odd_body(model))
    assert engine.requests[0].raw == odd_body(model)
    assert reply.raw == engine.requests[0].sent


def test_adding_a_field_keeps_the_other_values_and_their_order(serve, sglang, model):
    engine = sglang(version="0.5.9", dp_size=2)
    serve(engine).post(COMPLETIONS, odd_body(model))
    received = engine.requests[0]
    assert received.pinned
    assert [key for key in received.body if key != "data_parallel_rank"] == list(json.loads(odd_body(model)))
    for value in (b"[1.10,1e3 ]", b"12345678901234567890", b'"caf\\u00e9 \xc3\xa9"', b'{"z":1,"b":2}'):
        assert value in received.raw


def test_streams_flow_while_a_huge_prompt_is_tokenized(serve, vllm, model):
    engine = vllm(token_seconds=0.05, max_model_len=1 << 22)
    coordinator = serve(engine)
    engine.prompt_ids = lambda route, body: [1, 2, 3]  # Only the coordinator's tokenizer is under test.
    bodies = [request_body(COMPLETIONS, model, f"Stream {n}", 100_000, stream=True) for n in range(50)]
    streams = [coordinator.open(COMPLETIONS, body).first_token() for body in bodies]
    front_ends = coordinator.children("coordinator.proxy")

    def clocks():
        """The first stands still while the front ends are paused, and the second while this process is."""
        cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in front_ends)
        return cpu_seconds, engine.requests[0].output_tokens * engine.token_seconds

    huge = coordinator.open(CHAT, request_body(CHAT, model, (prose(10_000) * 200)[: 9 << 20]))
    times = [clocks()]
    while len(engine.requests) == 50:
        for stream in streams:
            assert stream.read()
        times.append(clocks())
    for stream in streams:
        stream.leave()
    assert huge.finish().status == 200
    assert huge.reason == "cold"
    gaps = [min(map(operator.sub, after, before)) for before, after in itertools.pairwise(times)]
    # A share of the tokenizing time, not a number of seconds, so that a slow machine does not matter.
    assert max(gaps, default=0) < max(0.5, sum(gaps) / 2)


@pytest.mark.parametrize(("stream", "hold_at"), [(True, 0), (True, 2), (False, 0), (False, 2)])
def test_a_client_that_leaves_closes_the_engines_request(serve, vllm, model, stream, hold_at):
    engine = vllm()
    coordinator = serve(engine)
    engine.script(Fault(hold_at=hold_at))
    call = coordinator.open(CHAT, request_body(CHAT, model, "Hello", stream=stream))
    eventually(lambda: engine.requests and engine.requests[0].output_tokens == hold_at)
    eventually(lambda: coordinator.in_flight(engine) == 1)
    call.leave()
    eventually(lambda: engine.requests[0].state == "aborted")
    eventually(lambda: coordinator.in_flight(engine) == 0)
    assert len(engine.requests) == 1


def test_a_client_that_leaves_while_queued_never_reaches_the_engine(serve, vllm, model):
    engine = vllm(block_size=128)
    coordinator = serve(engine)
    for n in range(20, 40):  # Nothing is queued until the rank's speed is known.
        engine.prefill_seconds = (1 + n % 4) * 0.02
        coordinator.post(COMPLETIONS, request_body(COMPLETIONS, model, [n] * (1 + n % 4) * 250, 1, stream=True))
    engine.requests.clear()
    bodies = [request_body(COMPLETIONS, model, [n] * 20_000, stream=True) for n in range(1, 13)]
    engine.script(Fault(times=math.inf, hold_at=0))
    calls = [coordinator.open(COMPLETIONS, body) for body in bodies]
    eventually(lambda: coordinator.metric("queue_length") > 0 and coordinator.metric("open_requests") == 12)
    for call in reversed(calls):
        call.leave()
    eventually(lambda: coordinator.metric("queue_length") + coordinator.in_flight(engine) == 0)
    eventually(lambda: not engine.open_requests)
    assert len(engine.requests) < 12


def test_a_failed_health_probe_does_not_reset_the_load(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine)
    engine.script(Fault(times=10, hold_at=1))
    body = request_body(COMPLETIONS, model, "Hello", stream=True)
    calls = [coordinator.open(COMPLETIONS, body).first_token() for _ in range(10)]
    probes = engine.probes.count("/health")
    engine.health_failures = 1
    eventually(lambda: engine.probes.count("/health") >= probes + 3)
    assert coordinator.in_flight(engine) == coordinator.explain(body)["candidates"][0]["in_flight"] == 10
    engine.release()
    assert {call.finish().text for call in calls} == {engine.expected_text(COMPLETIONS, body, 4)}


def test_pass_through_requests_count_as_load(serve, vllm, model):
    engines = vllm(), vllm()
    coordinator = serve(*engines)
    for engine in engines:
        engine.script(Fault(times=6, hold_at=0))
    calls = [coordinator.open("/v1/embeddings", {"model": model, "input": prose(50)}) for _ in range(6)]
    eventually(lambda: [coordinator.in_flight(engine) for engine in engines] == [3, 3])
    eventually(lambda: sum(len(engine.open_requests) for engine in engines) == 6)
    for engine in engines:
        engine.release()
    assert {call.finish().status for call in calls} == {200}


def test_events_cut_inside_a_character_arrive_intact_and_are_counted(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine)
    bodies = (request_body(CHAT, model, prose(40, seed), stream=True) for seed in range(1000))
    body = next(body for body in bodies if not engine.expected_text(CHAT, body, 4).isascii())
    engine.warm(0, engine.prompt_ids("chat", body))
    engine.script(Fault(segment_bytes=1))
    reply = coordinator.post(CHAT, body)
    assert reply.raw == engine.requests[0].sent
    eventually(lambda: coordinator.metric("reported_cached_tokens_total", model=model) == reply.reported == 64)
    assert coordinator.metric("time_to_first_token_seconds_count", model=model) == 1


@pytest.mark.parametrize("late", [False, True])
def test_a_clients_mistakes_are_relayed_and_not_held_against_the_engine(serve, vllm, model, late):
    engines = vllm(), vllm()
    coordinator = serve(*engines)
    for engine in engines:
        engine.script(Fault(times=math.inf, status=400, late=late))
    for _ in range(100):
        reply = coordinator.post(CHAT, request_body(CHAT, model, "Hello", stream=late))
        assert reply.error["error"]["message"] == "scripted failure"
        assert reply.status == 400 or late
    assert sum(len(engine.requests) for engine in engines) == 100
    assert [coordinator.state(engine) for engine in engines] == ["serving"] * 2


def test_a_keep_alive_connection_closed_as_we_reuse_it_goes_unnoticed(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine, retries={"max_attempts": 1})
    body = request_body(COMPLETIONS, model, "Hello")
    assert {coordinator.post(COMPLETIONS, body).status for _ in range(10)} == {200}
    assert len({received.peer_port for received in engine.requests}) <= 2, "one pooled connection a front end"
    engine.closes_reused_connections = True
    assert {coordinator.post(COMPLETIONS, body).status for _ in range(20)} == {200}
    assert engine.closed_connections >= 10
    assert coordinator.state(engine) == "serving"


def test_a_slow_reader_holds_back_the_engine(serve, vllm, model):
    engine = vllm()
    coordinator = serve(engine, timeouts={"between_tokens_seconds": PATIENCE_SECONDS})
    engine.script(Fault(padding_bytes=100_000))
    body = request_body(COMPLETIONS, model, "Hello", 600, stream=True)
    call = coordinator.open(COMPLETIONS, body).first_token()

    def stalled():
        before = engine.requests[0].output_tokens
        time.sleep(0.5)
        return engine.requests[0].output_tokens == before

    eventually(stalled)
    time.sleep(PATIENCE_SECONDS + 0.5)  # The timeout must not blame the engine for the client's pause.
    assert engine.requests[0].output_tokens < 400, "60 MB were taken from the engine, with nobody reading them"
    assert call.finish().text == engine.expected_text(COMPLETIONS, body, 600)
    assert len(engine.requests) == 1


def test_an_https_engine_is_reached_with_its_key_and_authority(serve, vllm, certificates, model):
    engine, untrusted = vllm(tls=certificates.server, api_key="engine-secret"), vllm(tls=certificates.server)
    instances = [engine.config(ca_file=certificates.ca_file), untrusted.config()]
    coordinator = serve(engine, models=[model_of(engine, instances=instances)])
    body = request_body(CHAT, model, "Hello", stream=True)
    for _ in range(4):
        reply = coordinator.post(CHAT, body, {"authorization": "Bearer the-clients-own"})
        assert reply.text == engine.expected_text(CHAT, body, 4)
    assert not untrusted.requests
    assert coordinator.state(untrusted) != "serving"
    assert "engine-secret" not in coordinator.log() + coordinator.admin.get("/instances").text


def test_the_openai_client_works(serve, vllm, model):
    engine = vllm(dp_size=2)
    with openai.OpenAI(base_url=f"{serve(engine).url}/v1", api_key="none", max_retries=0) as client:
        body = request_body(CHAT, model, "Hello")
        expected = engine.expected_text(CHAT, body, 4)
        assert client.chat.completions.create(**body).choices[0].message.content == expected
        chunks = client.chat.completions.create(**body, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        assert client.responses.create(model=model, input="Hello", max_output_tokens=4).output_text == expected
        assert [card.id for card in client.models.list()] == [model]
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="absent", prompt="Hello")


def test_the_anthropic_client_works(serve, vllm, model):
    engine = vllm(dp_size=2)
    coordinator = serve(engine, api_keys=[{"name": "team", "key": "team-secret"}])
    with anthropic.Anthropic(base_url=coordinator.url, api_key="team-secret", max_retries=0) as client:
        body = request_body(CHAT, model, "Hello")
        expected = engine.expected_text(CHAT, body, 4)
        assert client.messages.create(**body).content[0].text == expected
        with client.messages.stream(**body) as stream:
            assert stream.get_final_text() == expected
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**body | {"model": "absent"})
