"""However far a request has got when it is cancelled, nothing of it is left behind."""

import asyncio

import pytest

from coordinator.tokenizer.model import ModelTokenizer
from tests.proxy.wire import STREAM_HEAD, STREAMED, completion, stream, token, whole

PAIR = {"role": "prefill"}, {"role": "decode"}
HANDED_OVER = completion("a", "length") | {"kv_transfer_params": {"remote_block_ids": [1]}}


async def tokenizing(rig, monkeypatch):
    began = asyncio.Event()

    async def never(*_, **__):
        began.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(ModelTokenizer, "encode_async", never)
    await rig.start()
    return began.is_set


async def queued(rig, _):
    await rig.start()
    rig.delayed = []
    return lambda: rig.delayed


async def connecting(rig, _):
    await rig.start({"scheme": "https"})  # The engine never answers the handshake.
    return lambda: rig.engine_connections


async def prefill(rig, _):
    await rig.start()
    rig.scripts = [[STREAM_HEAD]]
    return lambda: rig.requests


async def between_legs(rig, _):
    await rig.start(PAIR[0], PAIR[1] | {"scheme": "https"})
    rig.scripts = [[*whole(HANDED_OVER), None]]
    return lambda: (
        rig.requests and rig.engine_connections and next(iter(rig.proxy.core.conductor.leases.values())).prefilled
    )


async def second_leg(rig, _):
    await rig.start(*PAIR)
    rig.scripts = [[*whole(HANDED_OVER), None]]
    return lambda: len(rig.requests) == 2


async def both_legs(rig, _):
    await rig.start(*(half | {"handoff": "bootstrap"} for half in PAIR))
    return lambda: len(rig.requests) == 2


async def awaiting_callback(rig, _):
    await rig.start(*(half | {"handoff": "ascend_layerwise"} for half in PAIR))
    return lambda: rig.requests


async def streaming(rig, _):
    await rig.start()
    rig.scripts = [[STREAM_HEAD, token("a")]]
    return lambda: rig.requests and rig.last_record().phase == "decode"


async def continuing(rig, _):
    await rig.start()
    rig.scripts = [[STREAM_HEAD, token("a"), None], [STREAM_HEAD, token("b")]]
    return lambda: len(rig.requests) == 2 and rig.last_record().phase == "decode"


@pytest.mark.parametrize("by", ["client", "operator"])
@pytest.mark.parametrize(
    "phase",
    [
        *(tokenizing, queued, connecting, prefill, between_legs),
        *(second_leg, both_legs, awaiting_callback, streaming, continuing),
    ],
)
async def test_a_cancelled_request_leaves_the_ledger_and_the_pools_clean(rig, monkeypatch, phase, by):
    reached = await phase(rig, monkeypatch)
    proxy = rig.proxy
    call = asyncio.create_task(rig.client.post("/v1/completions", json=STREAMED, headers={"x-request-id": "r"}))
    await rig.until(reached)
    await rig.until(lambda: rig.in_ledger() or phase in (tokenizing, queued))
    if by == "client":
        call.cancel()
    else:
        proxy.requests.cancel("r")
        assert b'"cancelled"' in (await call).content
    await rig.until(lambda: not proxy.requests.open)
    if rig.delayed:
        # The conductor places the request only now, after it has gone.
        await rig.until(lambda: any(type(message).__name__ == "Release" for _, message in rig.delayed))
        rig.place_delayed()

    await rig.until(lambda: not (rig.in_ledger() or rig.engine_connections or rig.http.held_bytes))
    assert rig.last_record().status == 499
    assert not (proxy.core.conductor.leases or proxy.core.conductor.fallback.untold or proxy.callbacks._expected)
    assert not proxy.engines._open
    await rig.until(lambda: not any(proxy.engines.pool((each.id, 0)).idle for each in rig.instances))
    assert not any(activity.failed for activity in proxy.engines.take_activity([])) or phase is continuing


async def test_a_client_that_hangs_up_on_the_last_event_has_had_its_reply(rig):
    await rig.start()
    rig.scripts = [stream("a")[:-1]]
    async with rig.client.stream("POST", "/v1/completions", json=STREAMED) as reply:
        async for line in reply.aiter_lines():
            if line == "data: [DONE]":
                break
    await rig.until(lambda: not (rig.proxy.requests.open or rig.in_ledger() or rig.engine_connections))
    assert (rig.last_record().status, rig.last_record().error) == (200, None)
