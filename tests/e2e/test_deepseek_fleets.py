"""Fleets that serve DeepSeek-V4. They are together because its tokenizer is slow to load."""

import pytest

from tests.support.client import CHAT, COMPLETIONS, GENERATE, prose, request_body
from tests.support.exchange import Fault
from tests.support.traffic import CACHE_ALONE, Traffic
from tests.support.waiting import eventually

REPORTS_ZERO = "0.5.23"
"""A release of SGLang that does not leave out a cached count of zero."""


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_long_prefixes_return_to_their_rank_among_two_instances_of_sixteen(serve, sglang, dsv4_tokenizer, model, path):
    engines = {
        e.id: e for e in (sglang(dsv4_tokenizer, version=REPORTS_ZERO, dp_size=16, block_size=128) for _ in range(2))
    }
    coordinator = serve(*engines.values())
    prefixes = [prose(5000, seed) for seed in range(6)]
    for engine in engines.values():
        engine.script(Fault(times=6, hold_at=1))
    calls = [
        coordinator.open(path, request_body(path, model, prefix, stream=True)).first_token() for prefix in prefixes
    ]
    for engine in engines.values():
        engine.faults.clear()
        engine.release()
    assert [(call.finish().reason, call.predicted, call.reported) for call in calls] == [("cold", 0, 0)] * 6
    assert len({call.rank for call in calls}) == 6, "cold prompts go by load"
    assert any(call.rank[1] > 0 for call in calls)

    for turn in range(2):
        for prefix, first in zip(prefixes, calls, strict=True):
            repeat = coordinator.post(path, request_body(path, model, f"{prefix} question {turn}"))
            assert (repeat.rank, repeat.reason) == (first.rank, "cache_hit")
            assert repeat.predicted == repeat.reported == 4992
            assert engines[first.rank[0]].requests[-1].rank == first.rank[1]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, GENERATE])
def test_long_prefixes_reach_their_prefill_rank_through_the_room(serve, sglang, dsv4_tokenizer, model, path):
    *prefills, decode = (
        sglang(dsv4_tokenizer, role=role, dp_size=16, block_size=128) for role in ("prefill", "prefill", "decode")
    )
    coordinator = serve(*prefills, decode)
    homes = {prose(5000): (prefills[n % 2], rank) for n, rank in enumerate((0, 5, 11, 15))}
    for prefix, (engine, rank) in homes.items():
        ids = engine.prompt_ids(engine.routes[path], request_body(path, model, prefix))
        engine.warm(rank, ids)
        coordinator.wait_hits({"model": model, "prompt": ids}, {(engine.id, rank): 4992})
    prefix = prose(5000)
    cold = coordinator.post(path, request_body(path, model, prefix))
    assert (cold.reason, cold.predicted) == ("cold", 0)
    homes[prefix] = next(engine for engine in prefills if engine.id == cold.rank[0]), cold.rank[1]

    for turn in range(2):
        for prefix, (engine, rank) in homes.items():
            reply = coordinator.post(path, request_body(path, model, f"{prefix} question {turn}", stream=bool(turn)))
            received = engine.requests[-1]
            assert (reply.rank, reply.predicted) == ((engine.id, rank), 4992)
            assert (received.body["bootstrap_room"] % 16, received.cached_tokens) == (rank, 4992)
            assert decode.requests[-1].body["bootstrap_room"] == received.body["bootstrap_room"]
    assert len({received.body["bootstrap_room"] for received in decode.requests if received.transferred}) == 11


def test_a_shortfall_on_a_hybrid_model_deletes_nothing(serve, sglang, dsv4_tokenizer):
    engine = sglang(dsv4_tokenizer, version=REPORTS_ZERO)
    coordinator = serve(engine)
    body = request_body(COMPLETIONS, engine.model, list(range(1000, 1129)), 1)
    engine.warm(0, body["prompt"])
    coordinator.wait_hits(body, {(engine.id, 0): 128})
    engine.clear(0, announce=False)
    engine.prefix_caching = False
    replies = [coordinator.post(COMPLETIONS, body) for _ in range(20)]
    assert {reply.reported for reply in replies} == {0}
    eventually(lambda: coordinator.hits(body)[engine.id, 0] < 128)  # The shortfall has been learnt.
    assert coordinator.metric("blocks", engine_instance=engine.id) == 8
    assert coordinator.metric("drift_blocks_total", engine_instance=engine.id) == 0


def test_a_rolling_upgrade_to_another_dialect_and_block_size_loses_nothing(serve, vllm, dsv4_tokenizer, model):
    """0.35 thinks by default and 0.23 does not, so the same chat differs from its second token on."""
    engines = [vllm(dsv4_tokenizer, version="0.23.0", block_size=16, dp_size=2, token_seconds=0.005) for _ in range(2)]
    coordinator = serve(*engines, scheduler=CACHE_ALONE)
    old, new = (vllm(dsv4_tokenizer, version=version, start=False) for version in ("0.23.0", "0.35.0"))
    assert (
        old.prompt_ids("chat", request_body(CHAT, model, "Hi"))[1]
        != new.prompt_ids("chat", request_body(CHAT, model, "Hi"))[1]
    )

    def hits_on(engine):
        """A chat that only this engine holds finds it, and the prediction is exact."""
        body = request_body(CHAT, model, prose(600))
        ids = engine.prompt_ids("chat", body)
        cached = (len(ids) - 1) // engine.block_size * engine.block_size
        engine.warm(1, ids)
        eventually(lambda: coordinator.hits(body).get((engine.id, 1)) == cached)
        reply = coordinator.post(CHAT, body)
        assert (reply.rank, reply.predicted, reply.reported) == ((engine.id, 1), cached, cached)

    with Traffic(coordinator, old, new) as traffic:
        for engine in engines:
            traffic.wait_for(20)
            engine.kill()
            traffic.wait_for(20)
            engine.version, engine.block_size = "0.35.0", 64
            engine.start()
            eventually(lambda engine=engine: coordinator.report(engine)["version"] == "0.35.0")
            coordinator.wait_serving(engine)
            for each in engines:
                hits_on(each)
        traffic.wait_for(20)
    assert not [warning for engine in engines for warning in coordinator.warnings(engine) if "disagree" in warning]
