import asyncio
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine_adapters.npu_worker.backends import timed
from engine_adapters.npu_worker.core.cost import ZERO_COST, CostModel
from engine_adapters.npu_worker.engine import (
    DuplicateRequest,
    Engine,
    EngineUnavailable,
    InvalidRequest,
    QueueFull,
    Quotas,
    Request,
    Sampling,
    Settings,
    SetupError,
)
from tests.npu_worker.driving import Outputs, rank_of
from tests.support.waiting import eventually

STUCK = CostModel(prefill_base_seconds=0, decode_step_seconds=3600)


def request(name="a", tokens=6, **sampling):
    return Request(name, list(range(100, 100 + tokens)), Sampling(**{"max_tokens": 5} | sampling))


def test_a_reply_is_the_script_and_continues_the_same_elsewhere(start_engine, script):
    engine = start_engine()
    prompt = engine.encode("Once upon a")
    whole = engine.generate(Request("a", prompt, Sampling(max_tokens=40)))
    assert whole.token_ids == script.continuation(prompt, 40)
    assert len(set(whole.token_ids)) > 15
    assert engine.encode("Once upon a" + whole.text) == prompt + whole.token_ids
    rest = start_engine().generate(Request("b", prompt + whole.token_ids[:7], Sampling(max_tokens=33)))
    assert rest.token_ids == whole.token_ids[7:]


def test_outputs_go_to_the_requests_callback_or_else_the_default(start_engine):
    default, own = Outputs(), Outputs()
    engine = start_engine(on_output=default)
    engine.submit(request("a"), own)
    engine.submit(request("b"))
    assert [own.next().request_id for _ in range(5)] == ["a"] * 5
    assert [default.next().request_id for _ in range(5)] == ["b"] * 5
    with pytest.raises(InvalidRequest, match="callback"):
        start_engine().submit(request())


async def test_async_calls(start_engine):
    engine, outputs = start_engine(), Outputs()
    await engine.submit_async(request("a"), outputs)
    replies = await asyncio.gather(*(engine.generate_async(request(name)) for name in "bcd"))
    assert [reply.token_ids for reply in replies] == [outputs.whole().token_ids] * 3
    with pytest.raises(InvalidRequest, match="empty"):
        await engine.submit_async(request(tokens=0), outputs)


def test_an_id_is_refused_while_in_flight_and_free_once_stopped(start_engine):
    engine, outputs = start_engine(cost=STUCK), Outputs()
    engine.submit(request(), outputs)
    with pytest.raises(DuplicateRequest):
        engine.generate(request())
    assert engine.in_progress == 1
    assert engine.stop("a") and not engine.stop("a")
    assert outputs.whole().finish_reason == "abort"
    engine.submit(request(), outputs)


def test_quotas_follow_the_requests(start_engine):
    engine, outputs = start_engine(cost=STUCK, dp_size=2, max_num_seqs=8, max_num_batched_tokens=100), Outputs()
    engine.submit(request(tokens=10), outputs)
    outputs.next()
    assert engine.quotas(rank=0) == Quotas(blocks=61, slots=7, tokens=99)
    engine.stop("a")
    assert engine.quotas() == Quotas(blocks=128, slots=16, tokens=200)


def test_requests_are_held_until_enough_are_queued(start_engine):
    order = []
    engine = start_engine(on_output=lambda output: order.append(output.request_id))
    engine.hold(3, timeout_seconds=3600)
    for name in "axb":
        engine.submit(request(name, max_tokens=2))
        engine.stop("x")
    assert (engine.in_progress, engine.quotas().blocks, order) == (2, 64, ["x"])
    engine.submit(request("c", max_tokens=2))
    eventually(lambda: order == list("xabcabc"))


def test_a_hold_ends_when_its_time_is_up(start_engine):
    engine = start_engine()
    engine.hold(3, timeout_seconds=0.05)
    assert engine.generate(request()).finish_reason == "length"


def test_a_wait_that_runs_out_stops_its_request(start_engine):
    engine = start_engine(cost=STUCK)
    with pytest.raises(TimeoutError):
        engine.generate(request(), timeout_seconds=0.1)
    eventually(lambda: engine.in_progress == 0 and engine.quotas().blocks == 64)


def test_a_full_queue_refuses(start_engine):
    engine, first = start_engine(cost=STUCK, max_num_seqs=1, max_queued=2, on_output=Outputs()), Outputs()
    engine.submit(request("a"), first)
    first.next()
    engine.submit(request("b"))
    engine.submit(request("c"))
    with pytest.raises(QueueFull):
        engine.submit(request("d"))


def test_a_callback_can_call_the_engine_and_its_failure_stops_only_its_request(start_engine):
    follow_up = Outputs()
    engine = start_engine()

    def callback(output):
        if output.finish_reason is None:
            engine.submit(request("b"), follow_up)
            raise ValueError

    engine.submit(request("a", max_tokens=100), callback)
    assert follow_up.whole().finish_reason == "length"
    assert engine.in_progress == 0


def test_a_failing_event_callback_does_not_stop_the_rank(start_engine, caplog):
    engine = start_engine(on_events=lambda rank, events: 1 / 0)
    assert engine.generate(request()).finish_reason == "length"
    assert "ZeroDivisionError" in caplog.text


def test_closing_ends_requests_and_threads(smol_tokenizer):
    threads, outputs = set(threading.enumerate()), Outputs()
    engine = Engine(Settings(model=str(smol_tokenizer), backend="timed", cost=STUCK, role="decode"), outputs)
    with pytest.raises(EngineUnavailable, match="not started"):
        engine.submit(request())
    with engine:
        engine.submit(request())
    assert outputs.whole().finish_reason == "abort"
    eventually(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(EngineUnavailable, match="closed"):
        engine.generate(request())


def test_a_failed_step_ends_its_requests_with_the_cause(start_engine):
    engine = start_engine()

    async def broken(*_):
        raise RuntimeError("device lost")

    rank_of(engine).runner.execute = broken
    assert "device lost" in engine.generate(request()).error
    with pytest.raises(EngineUnavailable, match="device lost"):
        engine.generate(request())


def test_stop_tokens_respect_min_tokens(start_engine, script, tokenizer):
    engine = start_engine()
    words = script.continuation(request().prompt_token_ids, 5)
    reply = engine.generate(request(stop_token_ids=(words[2],)))
    assert (reply.finish_reason, reply.stop_reason, reply.token_ids) == ("stop", words[2], words[:3])
    assert reply.text == tokenizer.decode(words[:2])
    assert engine.generate(request(stop_token_ids=(words[2],), min_tokens=3)).token_ids == words


@pytest.mark.parametrize("sampling", [{"top_k": 1.5}, {"stop": "text"}, {"logit_bias": {"1": 2}}])
def test_a_wrong_type_is_refused_before_it_reaches_a_batch(start_engine, sampling):
    with pytest.raises(InvalidRequest, match=next(iter(sampling))):
        start_engine().generate(request(**sampling))


@pytest.mark.parametrize(
    "field", [{"id": None}, {"prompt_token_ids": "text"}, {"sampling": None}, {"rank": "0"}, {"kv_transfer_params": 1}]
)
def test_a_request_with_a_wrong_type_is_refused_by_name(start_engine, field):
    with pytest.raises(InvalidRequest, match=next(iter(field))):
        start_engine(role="decode").generate(replace(request(), **field))


def test_messages_that_cannot_be_rendered_are_refused(start_engine):
    with pytest.raises(InvalidRequest):
        start_engine().encode([5])


def test_late_timers_do_not_add_up(start_engine, monkeypatch):
    now = 0.0

    async def late_sleep(seconds):
        nonlocal now
        now += seconds + 0.003

    monkeypatch.setattr(timed, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(timed, "asyncio", SimpleNamespace(sleep=late_sleep))
    engine = start_engine(cost=replace(ZERO_COST, prefill_base_seconds=2.0, decode_step_seconds=0.2), speed=20)
    engine.generate(request(max_tokens=101))
    assert now == pytest.approx(0.1 + 100 * 0.01 + 0.003)


@pytest.mark.parametrize("setting", [{"dp_size": 0}, {"block_size": -1}, {"backend": "tpu"}, {"speed": 0}])
def test_bad_settings_are_named(start_engine, setting):
    with pytest.raises(SetupError, match=next(iter(setting))):
        start_engine(**setting)
