"""A watcher keeps its member true to an engine that changes under it."""

import asyncio
import contextlib
import time

import pytest
from aiohttp import web
from msgspec.structs import replace

from coordinator.config.schema import Config, Health, InstanceConfig, ModelConfig
from coordinator.core.fleet import EngineLoad
from coordinator.core.records import RankActivity
from coordinator.demo.launch import free_ports
from coordinator.fleet import watcher as watcher_module
from coordinator.fleet.membership import Membership
from coordinator.fleet.watcher import Watcher
from coordinator.ipc.front_end import Tokenized


class Scene:
    """An engine that answers from `replies`, and the front end and conductor that a watcher talks to."""

    def __init__(self):
        self.replies, self.asked, self.loads, self.transports = {"/health": ""}, [], [], set()
        self.port = free_ports()
        model = self.model = ModelConfig(
            name="m", instances=(InstanceConfig(url=f"http://127.0.0.1:{self.port}", id="e"),)
        )
        health = Health(interval_seconds=0.05, timeout_seconds=30, breaker_seconds=0.05)
        self.watcher = None
        self.membership = Membership(Config(health=health, models=(model,)), self._changed)
        self.member = self.membership.members["e"]
        self.watcher = Watcher(self.member, self.membership, self)

    def _changed(self):
        if self.watcher is not None:
            self.watcher.fleet_changed()

    def show(self, ranks, tokens=0):
        lines = [f'vllm:num_requests_running{{engine="{rank}"}} 3' for rank in range(ranks)]
        self.replies["/metrics"] = "\n".join([*lines, f"vllm:generation_tokens_total {tokens}"])

    async def answer(self, request):
        self.transports.add(request.transport)
        self.asked.append((request.path, request.headers.get("x-data-parallel-rank")))
        reply = self.replies.get(request.path, 404)
        return web.Response(status=reply) if isinstance(reply, int) else web.Response(text=reply)

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not (self.member.published() and condition(self.member.published())):
                await asyncio.sleep(0.01)

    async def after_calls(self, path, count):
        self.asked.clear()
        await self.until(lambda _: [asked for asked, _ in self.asked].count(path) >= count)

    async def tokenize(self, request):
        return Tokenized(0, [1, 2], hybrid=True)

    async def before_settling(self, member):
        pass

    def report_load(self, loads):
        self.loads = loads


@pytest.fixture
async def scene(monkeypatch):
    # No periodic refresh, so that each test shows its own trigger.
    monkeypatch.setattr(watcher_module, "REFRESH_INTERVALS", 10_000)
    scene = Scene()
    runner = web.ServerRunner(web.Server(scene.answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", scene.port).start()
    task = asyncio.create_task(scene.watcher.run())
    yield scene
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    await runner.cleanup()


async def rediscovered(scene, ranks):
    await scene.until(lambda _: scene.member.settled)
    scene.show(ranks, tokens=100)
    scene.watcher.connection_failed()
    await scene.until(lambda instance: len(instance.ranks) == ranks)
    await scene.after_calls("/metrics", 4)


async def test_an_engine_that_answers_only_health_joins_with_local_tokens(scene):
    await scene.until(lambda _: scene.member.settled)
    instance = scene.member.published()
    assert (instance.state, instance.model, instance.token_source, instance.hybrid) == ("serving", "m", "local", True)


async def test_a_front_ends_broken_connection_leads_to_a_new_discovery_and_load_is_reported(scene):
    await rediscovered(scene, 2)
    assert scene.loads == [EngineLoad("e", 0, 3, 0), EngineLoad("e", 1, 3, 0)]


async def test_an_sglang_that_froze_while_idle_goes_down_once_a_request_waits_there(scene):
    scene.replies |= {
        "/server_info": '{"version": "0.5.23", "page_size": 16}',
        "/v1/loads": '{"loads": [{"dp_rank": 0, "num_running_reqs": 0}]}',
        "/ready": "",
    }
    await scene.until(lambda _: scene.member.settled)
    scene.watcher.connection_failed()
    await scene.after_calls("/ready", 2)
    scene.replies["/health"] = 503
    await scene.after_calls("/ready", 4)
    assert scene.member.state == "serving"

    def is_down_with_a_request_open(instance):
        scene.membership.observe([RankActivity(("e", 0), open=1)], time.monotonic())
        return instance.state == "down"

    await scene.until(is_down_with_a_request_open)


async def test_counters_that_fall_mean_a_restart(scene):
    await rediscovered(scene, 2)
    assert scene.member.published().started is None
    scene.show(3, tokens=0)
    await scene.until(lambda instance: instance.started and len(instance.ranks) == 3)


async def test_a_restart_between_two_probes_is_noticed_by_the_lost_connection(scene):
    await rediscovered(scene, 2)
    scene.show(3, tokens=100)
    for transport in scene.transports:
        transport.close()
    await scene.until(lambda instance: len(instance.ranks) == 3)


async def test_ids_from_a_newly_upgraded_engine_are_judged_in_its_new_dialect(scene):
    async def tokenize(request):
        scene.replies |= {"/version": '{"version": "0.23.0"}', "/tokenize": '{"tokens": [23]}'}
        verdicts.add(scene.member.tokens.source)
        return Tokenized(0, [23 if request.dialect.startswith("vllm-0.23.0") else 99])

    await scene.until(lambda _: scene.member.settled)
    scene.tokenize, verdicts = tokenize, set()
    scene.membership.configure(replace(scene.membership.config, models=(replace(scene.model, tokenizer="other"),)))
    await scene.until(lambda instance: scene.member.tokens.compared and instance.version == "0.23.0")
    assert verdicts == {scene.member.tokens.source} == {"local"}


async def test_a_route_that_fails_once_does_not_erase_what_it_told(scene, monkeypatch):
    monkeypatch.setattr(watcher_module, "DISCOVERY_TRIES", 10_000)
    await rediscovered(scene, 2)
    scene.replies["/metrics"] = 503
    scene.watcher.connection_failed()
    await scene.after_calls("/version", 2)
    assert len(scene.member.published().ranks) == 2


async def test_a_tripped_rank_returns_only_when_a_request_pinned_to_it_works(scene):
    await rediscovered(scene, 3)
    scene.replies["/v1/completions"] = 500
    scene.membership.observe([RankActivity(("e", 2), failed=5, failed_last=True)], 0.0)
    await scene.after_calls("/v1/completions", 2)
    assert {pin for path, pin in scene.asked if path == "/v1/completions"} == {"2"}
    assert [rank.available for rank in scene.member.published().ranks] == [True, True, False]
    scene.replies["/v1/completions"] = "{}"
    await scene.until(lambda instance: instance.ranks[2].available)


async def test_a_sleeping_engine_takes_nothing_until_it_wakes(scene):
    await rediscovered(scene, 2)
    page = scene.replies["/metrics"] + '\nvllm:engine_sleep_state{engine="0",sleep_state="awake"} '
    scene.replies["/metrics"] = page + "0.0"
    await scene.until(lambda instance: instance.state == "down")
    await scene.after_calls("/health", 2)
    assert (scene.member.state, scene.membership.view().asleep) == ("sleeping", {"e"})
    scene.replies["/metrics"] = page + "1.0"
    await scene.until(lambda instance: instance.state == "serving")
