import contextlib
import os
import random
import time

import pytest
from msgspec.structs import replace

from engine_adapters.npu_worker.core.cost import ZERO_COST
from engine_adapters.npu_worker.core.events import DEVICE, HOST
from engine_adapters.npu_worker.engine import InvalidRequest, Request, Sampling
from engine_adapters.npu_worker.rendezvous import Rendezvous
from tests.npu_worker.driving import FOR_PULL, FOR_PUSH, Outputs, by_pull, by_push, prefill_leg, rank_of
from tests.npu_worker.mirror import Mirror, assert_nothing_held
from tests.support.waiting import eventually

REQUEST = Request("a", list(range(100, 122)), Sampling(max_tokens=4))
NEVER = 800.0


@pytest.fixture
def pair(start_engine):
    def start(prefill=None, decode=None, **both):
        both = {"kv_lease_seconds": NEVER} | both
        return [
            start_engine(role=role, **both | (own or {})) for role, own in (("prefill", prefill), ("decode", decode))
        ]

    return start


def at_rest(*engines):
    for engine in engines:
        rank = rank_of(engine)
        engine._call(lambda rank=rank: assert_nothing_held(rank.scheduler), 30)
        usage = rank.handoff.manager.usage()
        assert (engine.in_progress, usage.keys, usage.transfers) == (0, 0, 0)
        assert not (rank.handoff._incoming or rank.handoff._outgoing or rank.runner._progress)
    return True


def transfers(engine):
    stats = rank_of(engine).stats()
    return stats.received_tokens, stats.failed_transfers


def offer(prefill, request=REQUEST):
    return prefill.generate(prefill_leg(request, FOR_PULL)).kv_transfer_params


@pytest.mark.parametrize("hand_off", [by_pull, by_push])
def test_decode_takes_only_the_blocks_that_it_lacks(pair, script, hand_off):
    prefill, decode = pair(max_num_batched_tokens=7)
    assert hand_off(prefill, decode, REQUEST).token_ids == script.continuation(REQUEST.prompt_token_ids, 4)
    assert transfers(decode) == (22, 0)
    longer = replace(REQUEST, prompt_token_ids=list(range(100, 132)))
    assert hand_off(prefill, decode, longer).cached_tokens == 20
    assert transfers(decode) == (22 + 12, 0)
    eventually(lambda: at_rest(prefill, decode))


def test_a_transfer_key_need_not_be_utf_8(pair, monkeypatch):
    monkeypatch.setitem(os.environb, b"NPU_WORKER_TRANSFER_KEY", b"\xff\xfe")
    prefill, decode = pair()
    by_pull(prefill, decode, REQUEST)
    assert transfers(decode) == (22, 0)


def test_an_unclaimed_prefill_expires_and_a_late_decode_recomputes(pair, script):
    prefill, decode = pair(prefill={"kv_lease_seconds": 0.1})
    params = offer(prefill)
    eventually(lambda: at_rest(prefill))
    reply = decode.generate(replace(REQUEST, kv_transfer_params=params))
    assert (reply.token_ids, transfers(decode)) == (script.continuation(REQUEST.prompt_token_ids, 4), (0, 1))


def test_decode_recomputes_when_the_prefill_worker_is_gone_or_never_pushes(pair):
    prefill, decode = pair(decode={"kv_lease_seconds": 0.1})
    params = offer(prefill)
    prefill.close()
    for given in (params, FOR_PUSH):
        assert decode.generate(replace(REQUEST, kv_transfer_params=given)).finish_reason == "length"
    assert transfers(decode) == (0, 2)
    eventually(lambda: at_rest(decode))


def test_a_decode_worker_that_refuses_a_request_frees_the_prefill(pair):
    prefill, decode = pair(decode={"max_model_len": 10})
    params = offer(prefill)
    assert prefill.quotas().blocks == 64 - 6
    with pytest.raises(InvalidRequest, match="context length"):
        decode.generate(replace(REQUEST, kv_transfer_params=params))
    eventually(lambda: at_rest(prefill, decode))


@pytest.mark.parametrize("hand_off", [by_pull, by_push])
@pytest.mark.parametrize("difference", ["block_size", "dtype", "model"])
def test_workers_that_differ_refuse_each_other(pair, smol_tokenizer, hand_off, difference):
    other = {"block_size": 8, "dtype": "float16", "model": "other"}[difference]
    prefill, decode = pair(decode={difference: other, "tokenizer": str(smol_tokenizer)})
    with pytest.raises(InvalidRequest, match="differ in model, dtype or block size"):
        hand_off(prefill, decode, REQUEST)


@pytest.mark.parametrize("change", [{"prompt_token_ids": list(range(200, 222))}, {"cache_salt": "another tenant"}])
def test_one_prompts_kv_is_never_taken_for_anothers(pair, change):
    prefill, decode = pair()
    decode.generate(replace(REQUEST, kv_transfer_params=offer(prefill), **change))
    assert transfers(decode) == (0, 1)


@pytest.mark.parametrize("change", [{"remote_port": 1}, {"remote_host": "::1"}, {"remote_signature": "é"}])
def test_an_address_that_no_worker_gave_out_is_refused(change):
    params = Rendezvous.issue("group", "127.0.0.1", 2, 0, b"secret").params()
    assert Rendezvous.accept(params, b"secret").port == 2
    for given, secret in (params | change, b"secret"), (params, b"another"), ({"remote_host": "a"}, b"secret"):
        with pytest.raises(InvalidRequest):
            Rendezvous.accept(given, secret)


def test_without_a_secret_kv_stays_on_this_machine():
    with pytest.raises(InvalidRequest, match="NPU_WORKER_TRANSFER_KEY"):
        Rendezvous.accept(Rendezvous.issue("group", "peer.invalid", 2, 0, b"").params(), b"")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("flow", ["pull", "push"])
def test_no_block_or_key_leaks_under_aborts_preemption_and_broken_transfers(pair, script, flow, seed):
    """No lease ends within the test, so every block and key has to come back by being released."""
    rng, events, replies = random.Random(seed), ([], []), []
    cost = replace(ZERO_COST, prefill_token_seconds=1e-4, decode_step_seconds=5e-4, transfer_token_seconds=1e-4)
    listeners = [{"on_events": lambda _, batch, own=own: own.extend(batch)} for own in events]
    prefill, decode = pair(*listeners, cost=cost, num_blocks=14, host_blocks=seed % 2 * 12, max_num_batched_tokens=9)

    def break_a_key(engine):
        manager = rank_of(engine).handoff.manager
        with contextlib.suppress(IndexError):
            manager.remove_key(rng.choice(keys[engine][-3:]))

    keys = {prefill: [], decode: []}
    for engine, method in (prefill, "offer"), (decode, "expect"):
        manager = rank_of(engine).handoff.manager
        grant = getattr(manager, method)
        setattr(manager, method, lambda key, *rest, g=grant, e=engine: keys[e].append(key) or g(key, *rest))

    def submit(request, outputs, flow):
        def after_prefill(output):
            if output.finish_reason is not None:
                decode.submit(replace(request, kv_transfer_params=output.kv_transfer_params), outputs)

        def after_push(output):
            if output.finish_reason == "abort":
                decode.stop(request.id)

        def from_decode(output):
            if output.kv_transfer_params:
                callbacks.append(lambda: prefill.submit(prefill_leg(request, output.kv_transfer_params), after_push))
            outputs(output)

        if flow == "pull":
            prefill.submit(prefill_leg(request, FOR_PULL), after_prefill)
        else:
            decode.submit(replace(request, kv_transfer_params=FOR_PUSH if flow == "push" else None), from_decode)

    def answer_callbacks():
        while callbacks:
            callbacks.pop(0)()
        return not (prefill.in_progress or decode.in_progress)

    callbacks = []
    for number in range(80):
        prompt = [rng.randrange(3)] * 8 + rng.choices(range(2), k=rng.randint(1, 12))
        replies.append((Request(str(number), prompt, Sampling(max_tokens=rng.randint(1, 30))), Outputs()))
        submit(*replies[-1], rng.choice([flow, flow, "local"]))
        time.sleep(rng.random() / 100)
        answer_callbacks()
        if rng.random() < 0.3:
            rng.choice([prefill, decode]).stop(str(number - rng.randrange(3)))
        if rng.random() < 0.3:
            break_a_key(rng.choice([prefill, decode]))
    eventually(lambda: answer_callbacks() and at_rest(prefill, decode), 60, 0.005)

    for request, outputs in replies:
        reply, expected = outputs.whole(), script.continuation(request.prompt_token_ids, request.sampling.max_tokens)
        assert reply.token_ids == (expected[: len(reply.token_ids)] if reply.finish_reason == "abort" else expected)
    for engine, published in zip((prefill, decode), events, strict=True):
        mirror, blocks = Mirror(), rank_of(engine).scheduler.blocks
        mirror.apply(published)
        assert mirror.tiers[DEVICE].keys() == blocks.device.by_hash.keys()
        assert mirror.tiers[HOST].keys() == blocks.host.by_hash.keys()
    assert rank_of(decode).stats().preemptions and transfers(decode)[0]
