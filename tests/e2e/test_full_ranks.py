"""A full rank's waiters, over two front ends."""

from tests.support.client import CHAT, request_body
from tests.support.exchange import Fault
from tests.support.serving import model_of
from tests.support.waiting import eventually


def test_a_light_team_gets_the_next_place_behind_a_flood(serve, vllm, model):
    engine = vllm()
    keys = [{"name": name, "key": name} for name in ("flood", "light")]
    keys.append({"name": "hurried", "key": "hurried", "max_queue_seconds": 0.05})
    instances = [engine.config() | {"max_running": 2}]
    coordinator = serve(engine, api_keys=keys, models=[model_of(engine, instances=instances)])
    engine.script(Fault(hold_at=1, times=100))

    def send(team):
        return coordinator.open(CHAT, request_body(CHAT, model, "Hello", stream=True), {"x-api-key": team})

    running = [send("flood").first_token() for _ in range(2)]
    for _ in range(6):
        send("flood")
    eventually(lambda: coordinator.metric("queue_length") == 6)
    light = send("light")
    eventually(lambda: coordinator.metric("queue_length") == 7)
    assert coordinator.metric("backlog_seconds") > 0
    refused = send("hurried").finish()
    assert (refused.status, int(refused.headers["retry-after"]) >= 1) == (429, True)
    assert len(engine.requests) == 2
    running[0].leave()
    light.first_token()
    assert len(engine.requests) == 3
