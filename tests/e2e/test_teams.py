"""The guide's config file and a team's limits, over two front ends and a conductor that dies."""

import re
from pathlib import Path

import yaml

from tests.support.client import CHAT, prose, request_body
from tests.support.exchange import Fault
from tests.support.waiting import eventually

GUIDE = (Path(__file__).parents[2] / "docs" / "teams.md").read_text()


def test_the_guides_teams_are_limited_and_counted(serve, vllm, model):
    example = re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1]
    keys = yaml.safe_load(re.sub(r"\$\{(\w+)}", r"\1", example).replace("deepseek-v4", model))["api_keys"]
    engine = vllm()
    coordinator = serve(engine, api_keys=keys)
    for secret in ("AGENTS_KEY", "BATCH_KEY", "BATCH_KEY"):
        body = request_body(CHAT, model, prose(100, seed=secret), max_tokens=5) | {"stream": True}
        reply = coordinator.post(CHAT, body, {"x-api-key": secret})
        assert reply.status == 200 and b"usage" not in reply.raw
    assert reply.headers["x-ratelimit-limit-tokens"] == "600000"
    batch = engine.requests[-2:]
    expected = [sum(len(each.prompt_ids) for each in batch), sum(each.cached_tokens for each in batch), 10]
    assert batch[1].cached_tokens

    def counted():
        return [coordinator.metric("usage_tokens_total", key="batch", kind=k) for k in ("prompt", "cached", "output")]

    eventually(lambda: counted() == expected)
    assert coordinator.metric("key_time_to_first_token_seconds_count", key="agents") == 1


def test_open_requests_are_limited_exactly_and_a_new_conductor_learns_of_them(serve, vllm, model):
    engine = vllm()
    keys = [{"name": "few", "key": "old", "max_open_requests": 3}, {"name": "few", "key": "new"}]
    coordinator = serve(engine, api_keys=keys)
    body = request_body(CHAT, model, "Hello", stream=True)

    def statuses(count):
        calls = [coordinator.open(CHAT, body, {"x-api-key": ("old", "new")[n % 2]}) for n in range(count)]
        return sorted(call.read_until(lambda _: True).status for call in calls)

    engine.script(Fault(hold_at=1, times=100))
    assert statuses(16) == [200] * 3 + [429] * 13
    assert coordinator.metric("key_refusals_total", key="few", cause="too_many_open_requests") == 13
    (conductor,) = coordinator.children("coordinator.conductor")
    log_start = len(coordinator.log())
    conductor.kill()
    eventually(lambda: coordinator.log()[log_start:].count("placing requests with conductor") == 2, 60)
    eventually(lambda: coordinator.in_flight(engine) == 3, 60)
    assert statuses(8) == [429] * 8
    coordinator.leave_all()
    eventually(lambda: coordinator.metric("open_requests") + coordinator.in_flight(engine) == 0)
    assert statuses(4) == [200] * 3 + [429]
