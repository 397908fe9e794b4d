"""Engines that answer only /health and the inference routes, and publish no events."""

from aiohttp import web

from tests.support.client import CHAT, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import model_of
from tests.support.waiting import eventually


async def only_health(path, received):
    return web.Response(status=200 if path == "/health" else 404)


def test_they_are_served_continued_and_examined(serve, vllm, model):
    engines = [vllm(events=False, reports_cached_tokens=False) for _ in range(2)]
    faults = [Fault(cut_at=3)]
    for engine in engines:
        engine._describe, engine.faults = only_health, faults
    # With only a url, the conventional event ports would be tried, and they are not ours.
    instances = [{"url": engine.url, "kv_events": {"enabled": False}} for engine in engines]
    coordinator = serve(*engines, models=[model_of(*engines, instances=instances)])

    body = request_body(CHAT, model, prose(300), 8) | {"stream": True}
    reply = coordinator.post(CHAT, body)
    assert (reply.error, reply.text) == (None, engines[0].expected_text(CHAT, body, 8))
    eventually(lambda: coordinator.post(CHAT, body).reason == "cache_hit")
    assert coordinator.metric("reported_prompt_tokens_total") == 0, "missing usage is unknown, not a miss"

    for instance in coordinator.admin.post("/doctor").json()["instances"]:
        causes = {finding.get("cause") for finding in instance["findings"]}
        assert causes - {None} == {"tokenizer_unchecked", "events_off", "cached_tokens_unreported"}, instance
