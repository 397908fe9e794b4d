"""`Router` in this process, in front of stand-in engines on real sockets."""

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from coordinator import ConfigError, Router, RoutingError
from coordinator.core.placement import Outcome, PlacementRequest
from coordinator.demo.launch import Server, free_ports, local_url
from coordinator.routing.request import EngineBody
from coordinator.tokenizer import backend
from tests.support.client import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prose, request_body
from tests.support.sglang import Sglang
from tests.support.vllm import Vllm

ROOT = Path(__file__).parents[2]


@pytest.fixture
def start(smol_tokenizer):
    with contextlib.ExitStack() as engines:
        yield lambda kind=Sglang, **options: engines.enter_context(kind(smol_tokenizer, **options))


@pytest.fixture
def router_for(tmp_path):
    def make(*engines, **sections):
        model = {"name": "model", "tokenizer": engines[0].tokenizer, "instances": [each.config() for each in engines]}
        (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model]} | sections))
        return Router(config=tmp_path / "fleet.yaml")

    return make


async def send(router, body, path=None, **options):
    async with router.route(body, path, **options) as placement, httpx.AsyncClient(trust_env=False) as http:
        reply = await http.post(placement.url + placement.path, content=placement.body, headers=placement.headers)
        placement.usage(reply.raise_for_status().json())
    return placement, reply.json()


async def in_flight(router):
    # An answer on the front end's link shows that the conductor has read all that was sent on it before.
    await router._runner.core.conductor.explain(PlacementRequest("model", 1))
    return sum(rank.load.in_flight for rank in (await router._runner.conductors.status()).ranks)


def listening_ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_importing_it_starts_nothing():
    program = (
        "import os, sys, threading; environment = dict(os.environ); from coordinator import Router;"
        "Router(['http://127.0.0.1:1']);"
        "assert threading.active_count() == 1 and os.environ == environment;"
        "assert not {'torch', 'transformers', 'fastapi', 'uvicorn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


async def test_a_prompt_returns_to_its_rank_on_every_api(start, router_for):
    engines = start(Vllm, dp_size=2, version="0.35.0", api_key="secret"), start(Vllm, dp_size=2, version="0.35.0")
    ports, tasks = listening_ports(), asyncio.all_tasks()
    async with router_for(*engines) as router:
        assert listening_ports() == ports
        ranks = set()
        for seed, path in enumerate((COMPLETIONS, CHAT, MESSAGES, RESPONSES)):
            body = request_body(path, "model", prose(200, seed))
            first, _ = await send(router, body, MESSAGES if path == MESSAGES else None)
            again, _ = await send(router, body, first.path)
            received = next(each for each in engines if each.url == again.url).requests[-1]
            assert (first.path, first.cached_tokens < 32, again.reason) == (path, True, "cache_hit")
            assert (again.url, again.dp_rank, received.rank) == (first.url, first.dp_rank, first.dp_rank)
            assert again.cached_tokens == received.cached_tokens >= 192
            assert "secret" not in repr(again)
            ranks.add((first.url, first.dp_rank))
        assert len(ranks) > 1
    assert asyncio.all_tasks() == tasks


async def test_urls_are_enough_and_ids_may_be_an_array(start):
    engine = start(dp_size=2)
    async with Router(engines=[engine.url]) as router:
        body = {"prompt": np.arange(100, 200), "max_tokens": 1}
        first, _ = await send(router, body)
        again, reply = await send(router, body)
    assert again.dp_rank == first.dp_rank
    assert again.cached_tokens == reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


async def test_the_rank_is_released_on_every_exit(start, router_for):
    async with router_for(start()) as router:
        entered = asyncio.Event()

        async def hold():
            async with router.route({"prompt": prose(50)}):
                entered.set()
                await asyncio.Event().wait()

        with pytest.raises(KeyError):
            async with router.route({"prompt": "Hi"}):
                assert await in_flight(router) == 1
                raise KeyError
        for turns in range(12):
            holder = asyncio.create_task(hold())
            await (entered.wait() if turns == 0 else asyncio.sleep(0))
            for _ in range(turns):
                await asyncio.sleep(0)
            holder.cancel()
            await asyncio.wait([holder])
            assert await in_flight(router) == 0


async def test_after_a_failure_the_request_can_go_elsewhere_and_the_engine_leaves_service(start, router_for):
    engines = {each.url: each for each in (start(), start())}
    body = {"prompt": prose(200)}
    async with router_for(*engines.values(), health={"interval_seconds": 600}) as router:
        first, _ = await send(router, body)
        assert (await send(router, body, avoid=[first]))[0].url != first.url
        engines[first.url].kill()
        async with router.route(body, avoid=[(await send(router, body, avoid=[first]))[0]]) as placement:
            assert placement.url == first.url
            placement.failed()
        async with asyncio.timeout(30):
            while router._runner.core.catalog.instances[first.instance].state == "serving":
                await asyncio.sleep(0.01)
        assert {(await send(router, {"prompt": prose(20)}))[0].url for _ in range(3)} == engines.keys() - {first.url}


async def test_a_stored_response_is_continued_where_it_was_made(start, router_for):
    async with router_for(start(Vllm), start(Vllm)) as router:
        first, reply = await send(router, {"input": "Hi"})
        async with router.route({"input": "And?", "previous_response_id": reply["id"]}) as placement:
            assert (placement.url, placement.reason) == (first.url, "previous_response")


async def test_routers_that_share_a_conductor_share_what_it_knows_and_outlive_it(start, router_for):
    engines, port = (start(), start()), free_ports()
    settings = {"conductor": {"urls": [local_url(port)]}}
    async with contextlib.AsyncExitStack() as stack:
        conductor = stack.enter_context(Server.module("coordinator.conductor", "--port", port))
        conductor.wait_ready(f"{local_url(port)}/health")
        one, other = [await stack.enter_async_context(router_for(*engines, **settings)) for _ in range(2)]
        async with one.route({"prompt": prose(200, 1)}) as held, other.route({"prompt": prose(200, 1)}) as twin:
            assert (twin.url, twin.reason) == (held.url, "cache_hit")
        conductor.stop()
        assert (await send(one, {"prompt": "Hi"}))[0].reason == "no_conductor"


async def test_what_cannot_be_routed_is_refused_with_its_cause(start, router_for):
    router = router_for(start(Vllm))
    with pytest.raises(RuntimeError, match="enter the Router first"):
        await send(router, {"prompt": "Hi"})
    async with router:
        for body, path, code in [
            ({"prompt": "Hi", "model": "other"}, None, "model_not_found"),
            ({"max_tokens": 1}, None, "invalid_request"),
            ({"prompt": object()}, None, "invalid_json"),
            (b"[", None, "invalid_json"),
            ({"prompt": "Hi"}, "/v1/nothing", "not_found"),
            ({"text": "Hi"}, "/generate", "not_found"),
        ]:
            with pytest.raises(RoutingError) as refusal:
                await send(router, body, path)
            assert refusal.value.code == code
    async with router_for(start(role="prefill"), start(role="decode")) as router:
        with pytest.raises(RoutingError, match="only the proxy"):
            await send(router, {"prompt": "Hi"})


async def test_a_fleet_that_does_not_answer_is_named():
    url, tasks = local_url(free_ports()), asyncio.all_tasks()
    with pytest.raises(RoutingError, match=f"{url.removeprefix('http://')}: .*nothing is listening"):
        async with Router(url):
            pass
    assert asyncio.all_tasks() == tasks


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "give engines"),
        ({"engines": ["ftp://engine"]}, "engines: "),
        ({"config": "absent.yaml"}, "cannot read"),
        ({"config": "fleet.yaml", "engines": ["http://engine"]}, "either"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, said):
    with pytest.raises(ConfigError, match=said):
        Router(**arguments)


def test_the_example_samples_groups_that_share_their_prompt(start):
    engines = start(dp_size=2), start(dp_size=2)
    command = [sys.executable, ROOT / "examples/sample_groups.py", *(each.url for each in engines)]
    prompts = "\n".join(prose(1500, seed) for seed in range(4))
    printed = subprocess.run(command, input=prompts, capture_output=True, text=True, cwd=ROOT)
    assert (printed.returncode, printed.stderr) == (0, "")
    groups = [json.loads(line)["samples"] for line in printed.stdout.splitlines()]
    assert [len(samples) for samples in groups] == [4] * 4
    assert all(sum(each["cached_tokens"] > 1000 for each in samples) >= 2 for samples in groups)
    assert len({samples[0]["rank"] for samples in groups}) > 1


async def test_an_adapter_can_be_used_as_soon_as_it_is_loaded(start, router_for):
    lacking, loading = start(), start()
    async with router_for(lacking, loading, health={"interval_seconds": 600}) as router:
        loading.adapters = ("fresh",)
        for _ in range(100):
            # On a loaded machine the first search can run out of time.
            with contextlib.suppress(RoutingError):
                placement, _ = await send(router, {"model": "fresh", "prompt": "Hi"})
                break
            await asyncio.sleep(0.2)
    assert placement.url == loading.url


async def test_the_callers_environment_and_log_are_left_alone(start, router_for, monkeypatch, caplog):
    router = router_for(start())
    for name in backend._SINGLE_THREADED:
        monkeypatch.delenv(name, raising=False)
    environment = dict(os.environ)
    caplog.set_level(logging.INFO)
    async with router, router.route({"prompt": "Hi"}) as placement:
        post, rank = router._runner.engines.post, (placement.instance, placement.dp_rank)
        assert json.loads(await post(rank, COMPLETIONS, EngineBody(placement.body, None), b""))["choices"]
        with pytest.raises(ConnectionError, match="answered 404"):
            await post(rank, "/absent", EngineBody(b"{}", None), b"")
    assert dict(os.environ) == environment
    assert not [record.message for record in caplog.records if record.name == "httpx"]


async def test_requests_and_replies_are_read_as_the_proxy_reads_them(start, router_for):
    async with router_for(start(version="0.5.21")) as router:
        async with router.route({"prompt": prose(200), "cache_salt": "s"}, "/tokenize") as placement:
            assert placement._lease.request.prompt_tokens == 0
        async with router.route(request_body(MESSAGES, "model", "Hi"), MESSAGES) as placement:
            placement.usage({"type": "message_start", "message": {"usage": {"cache_read_input_tokens": 32}}})
            placement.usage({"type": "message_delta", "usage": {"output_tokens": 7}})
            assert placement._lease.outcome == Outcome(True, 32, 7)
        async with router.route({"prompt": "Hi"}) as placement:
            placement.usage({"usage": {"completion_tokens": 1, "prompt_tokens_details": None}})
            assert placement._lease.outcome == Outcome(True, 0, 1), "this release leaves out a count of zero"


async def test_a_request_that_is_waiting_when_the_router_closes_is_refused(start, router_for):
    async with router_for(start()) as router:
        # With no message passed on, the conductor never answers.
        router._runner.core.conductor.links.channel.send = lambda message: None
        waiting = asyncio.create_task(send(router, {"prompt": [1, 2, 3]}))
        while not router._runner.core.conductor.leases:
            await asyncio.sleep(0)
    with pytest.raises(RoutingError, match="was closed"):
        await waiting
