"""From requests, through the conductor's link, to the number."""

import asyncio
import contextlib

import yaml

from coordinator import Router
from coordinator.supervisor.autoscaling import DesiredInstances
from tests.support.serving import model_of
from tests.support.vllm import Vllm


async def test_the_number_follows_the_sequences_and_the_conductor_reports_the_prompts(
    smol_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr("coordinator.supervisor.autoscaling.UPDATE_SECONDS", 0.01)
    with Vllm(smol_tokenizer) as engine:
        model = model_of(engine, instances=[engine.config(max_running=4)])
        (file := tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"models": [model]}))
        async with Router(config=file) as router, contextlib.AsyncExitStack() as open_requests:
            fleet = router._runner
            desired = DesiredInstances(fleet)
            fleet.spawn(desired.run())
            assert desired.current() == {("model", "mixed"): 1}
            for number in range(4):
                await open_requests.enter_async_context(router.route({"prompt": [number] * 40, "max_tokens": 1}))
            async with asyncio.timeout(30):
                while desired.current() != {("model", "mixed"): 2}:
                    await asyncio.sleep(0.01)
            (demand,) = (await fleet.conductors.status()).demands
            assert demand.model == "model" and demand.requests_per_second > 0
