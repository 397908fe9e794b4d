"""Slices as the engine and the client see them. The test plays the scheduler."""

import asyncio
import json
import re

import pytest

from coordinator.core.fleet import Rank
from coordinator.core.placement import Placement, Slice
from coordinator.ipc.conductor import Place, Placed, Release, SendSlice, SliceDone
from tests.proxy.forwarding.test_usage import as_script, recorded
from tests.proxy.wire import STREAMED, completion, stream, whole

IDS = list(range(1, 401))


def sent(rig, kind):
    return [message for _, message in rig.delayed if isinstance(message, kind)]


async def waiting(rig, path, body, **options):
    """Returns the client's call once it waits for a placement, and the means to answer it."""
    rig.delayed = []
    call = asyncio.create_task(rig.client.post(path, json=body, **options))
    await rig.until(lambda: sent(rig, Place))
    link, place = next(pair for pair in rig.delayed if isinstance(pair[1], Place))
    return call, lambda kind, value: link.send(kind(place.ticket, value))


async def test_a_slice_names_the_same_cache_and_rank_as_its_request(rig):
    keys = [{"name": "red", "key": "red", "cache_salt": "red"}]
    await rig.start({"ranks": (Rank(0, 0), Rank(1, 1)), "adapters": ("sql",)}, api_keys=keys)
    body = STREAMED | {"model": "m:sql", "prompt": IDS, "kv_transfer_params": {"x": 1}}
    call, answer = await waiting(rig, "/v1/completions", body, headers={"x-api-key": "red"})
    rig.scripts = [whole(completion("x", "length")), stream("a")]
    answer(SendSlice, Slice(("a", 1), 128))
    await rig.until(lambda: sent(rig, SliceDone))
    answer(Placed, Placement(("a", 1), "cold", 128, sliced_tokens=128))
    assert (await call).headers["x-kv-predicted-cached-tokens"] == "0"
    assert rig.requests[0] == {
        "model": "sql",
        "cache_salt": "red",
        "prompt": IDS[:128],
        "max_tokens": 1,
        "temperature": 0,
    }
    assert all(b"x-data-parallel-rank: 1\r\n" in head for head in rig.heads)
    assert rig.last_record().sliced_tokens == 128


@pytest.mark.parametrize("name", ["cache_salt", "extra_key", "lora_path"])
async def test_a_prompt_is_not_sliced_if_its_slices_would_lose_its_salt_or_adapter(rig, name):
    await rig.start({})
    core = rig.proxy.core
    for value, sliceable in (("x", True), (["x"], False)):
        request = core.read("completions", core.parse(json.dumps({"prompt": [IDS], name: value}).encode()))
        await core.tokenize(request)
        assert core.route(request).request.sliceable == sliceable


async def test_a_client_that_leaves_closes_its_slice(rig):
    await rig.start({})
    call, answer = await waiting(rig, "/v1/completions", STREAMED | {"prompt": IDS})
    answer(SendSlice, Slice(("a", 0), 128))
    await rig.until(lambda: rig.requests)
    call.cancel()
    await rig.until(lambda: rig.proxy.sweep(0) or (sent(rig, Release) and not rig.engine_connections))


async def test_a_slice_that_fails_is_no_attempt_and_no_failure_of_the_rank(rig):
    await rig.start({})
    call, answer = await waiting(rig, "/v1/completions", STREAMED | {"prompt": IDS})
    rig.scripts = [whole({"error": "no"}, 500), stream("a")]
    answer(SendSlice, Slice(("a", 0), 128))
    await rig.until(lambda: sent(rig, SliceDone))
    answer(Placed, Placement(("a", 0), "cold"))
    assert ((await call).status_code, sent(rig, SliceDone)[0].outcome.succeeded) == (200, False)
    assert len(rig.last_record().attempts) == 1
    assert not any(each.failed for each in rig.proxy.engines.take_activity(()))


def numbers(text, *keys):
    return [int(number) for number in re.findall(rf'"(?:{"|".join(keys)})": ?(\d+)', text)]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_usage_is_net_of_slices_on_every_route(rig, engine):
    await rig.start({"engine": engine})
    cached_keys = ("cached_tokens", "cache_read_input_tokens")
    for each in (each for each in recorded(engine) if each["name"].startswith("warm")):
        gross = numbers(each["reply"], *cached_keys)
        call, answer = await waiting(rig, each["path"], each["body"] | {"model": "m"})
        rig.scripts = [as_script(each)]
        answer(Placed, Placement(("a", 0), "cache_hit", gross[-1], sliced_tokens=16))
        reply = await call
        await rig.until(lambda: sent(rig, Release))
        net, record = gross[-1] - 16, rig.last_record()
        assert numbers(reply.text, *cached_keys) == [count - 16 for count in gross], each["path"]
        assert (record.predicted_cached_tokens, record.reported_cached_tokens) == (net, net)
        assert sent(rig, Release)[0].outcome.cached_tokens == gross[-1]
        if each["path"] == "/v1/messages":
            parts = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
            assert sum(numbers(reply.text, *parts)) == sum(numbers(each["reply"], *parts))


def usage(cached_tokens):
    return whole(completion("a", "stop") | {"usage": {"prompt_tokens_details": {"cached_tokens": cached_tokens}}})


async def test_slices_of_an_earlier_attempt_on_the_same_rank_are_no_hit(rig):
    await rig.start({})
    call, answer = await waiting(rig, "/v1/completions", {"prompt": IDS})
    rig.scripts = [[None], usage(128)]
    answer(Placed, Placement(("a", 0), "cold", 128, sliced_tokens=128))
    await rig.until(lambda: len(sent(rig, Place)) == 2)
    rig.delayed[0][0].send(Placed(sent(rig, Place)[1].ticket, Placement(("a", 0), "cache_hit", 128)))
    assert (await call).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize(("decodes_count", "shown"), [(160, 32), (399, 399)])
async def test_a_decode_instances_count_is_changed_only_if_it_is_the_prefills(rig, decodes_count, shown):
    await rig.start({"role": "prefill"}, {"role": "decode"})
    call, answer = await waiting(rig, "/v1/completions", {"prompt": IDS})
    rig.scripts = [usage(160), usage(decodes_count)]
    answer(Placed, Placement(("a", 0), "cache_hit", 160, ("b", 0), sliced_tokens=128))
    assert json.loads((await call).content)["usage"]["prompt_tokens_details"]["cached_tokens"] == shown
    assert rig.last_record().reported_cached_tokens == 32
