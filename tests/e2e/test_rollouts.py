"""Canaries, gradual drains and replicas, through the ports."""

import math

from coordinator.demo.launch import Server, free_ports, is_free, local_url
from tests.support.client import CHAT, COMPLETIONS, RESPONSES, prose, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.waiting import eventually

SYSTEM = {"role": "system", "content": prose(200, seed=1)}


def chat_turn(coordinator, model, messages):
    messages.append({"role": "user", "content": prose(40)})
    reply = coordinator.post(CHAT, {"model": model, "messages": messages, "max_tokens": 4, "stream": True})
    messages.append({"role": "assistant", "content": reply.text})
    return reply.rank[0]


def test_a_canary_from_the_file_keeps_its_chats_and_shows_how_it_fares(serve, vllm, model):
    stable, canary = vllm(dp_size=2), vllm()
    instances = [stable.config(), canary.config(traffic_share=0.3, labels={"release": "1.10"})]
    coordinator = serve(stable, models=[model_of(stable, instances=instances)])
    eventually(lambda: coordinator.state(canary) == "serving")
    canary.wait_subscribed()
    eventually(lambda: coordinator.sync(canary.id)["ranks"][0]["stream"]["state"] == "live")
    chats = [[SYSTEM] for _ in range(20)]
    began = [chat_turn(coordinator, model, chat) for chat in chats]
    assert 4 <= (on_canary := began.count(canary.id)) <= 7
    assert [chat_turn(coordinator, model, chat) for chat in chats] == began

    canary.script(Fault(status=500))
    assert chat_turn(coordinator, model, chats[began.index(canary.id)]) == stable.id

    def figure(name, **labels):
        return coordinator.metric(f"instance_{name}", engine_instance=canary.id, **labels)

    assert (figure("requests_total", result="ok"), figure("requests_total", result="failed")) == (2 * on_canary, 1)
    assert figure("time_to_first_token_seconds_count") == 2 * on_canary
    assert 0.5 < figure("cached_tokens_total") / figure("prompt_tokens_total") < 1
    assert (figure("traffic_share"), figure("label", value="1.10")) == (0.3, 1)


def test_a_canary_gets_its_share_of_questions_that_add_no_whole_block_to_the_system_prompt(serve, vllm, model):
    stable, canary = vllm(), vllm()
    coordinator = serve(
        stable, models=[model_of(stable, instances=[stable.config(), canary.config(traffic_share=0.5)])]
    )
    eventually(lambda: coordinator.state(canary) == "serving")
    canary.wait_subscribed()
    eventually(lambda: coordinator.sync(canary.id)["ranks"][0]["stream"]["state"] == "live")

    def served_by(prompt):
        return coordinator.post(COMPLETIONS, request_body(COMPLETIONS, model, prompt)).rank[0]

    assert 12 <= [served_by([*range(320), 7, question]) for question in range(40)].count(canary.id) <= 28
    for first in (1000, 2000):
        assert len({served_by(list(range(first, first + 65 + turn))) for turn in range(8)}) == 1


def test_bad_values_name_their_cause_and_change_nothing(serve, vllm, model):
    first, second = vllm(), vllm()
    coordinator = serve(first, second)
    admin, path = coordinator.admin, f"/instances/{second.id}"
    assert admin.patch(f"/instances/{first.id}", json={"traffic_share": 0.6}).json()["traffic_share"] == 0.6
    for reply, cause in (
        (admin.patch(path, json={"traffic_share": 1.5}), "<= 1.0 - at `traffic_share`"),
        (admin.patch(path, json={"traffic_share": 0.5, "labels": {"a": "b"}}), f"more than 1: {first.id} has 0.6"),
        (admin.patch(path, json={"traffic_share": 0.1, "labels": {"a b": "c"}}), "not a label's name"),
        (admin.patch(path, json={"share": 0.1}), "unknown field `share`"),
        (admin.post("/instances", json=vllm(start=False).config(traffic_share=0.5)), "add up to 1.1"),
        *((admin.delete(path, params={"over_seconds": bad}), "over_seconds") for bad in (-1, math.nan, "soon", 1e9)),
    ):
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text
    for shares, cause in (((None, 0.5), "add up to 1.1"), ((0.7, 0.7), "add up to 1.4"), ((2, None), "at most 1")):
        listed = [engine.config(traffic_share=share) for engine, share in zip((first, second), shares, strict=True)]
        log_start = len(coordinator.log())
        coordinator.reload(models=[model_of(first, instances=listed)])
        assert cause in coordinator.log()[log_start:].partition("reload refused")[2]
    reports = [(each["state"], each["traffic_share"], each["labels"]) for each in coordinator.instances()]
    assert reports == [("serving", 0.6, {}), ("serving", None, {})]


def test_a_draining_instance_serves_its_stored_responses_until_it_leaves(serve, vllm, model):
    coordinator = serve(vllm(), vllm(), scheduler={"policy": "round_robin"})
    first = coordinator.post(RESPONSES, request_body(RESPONSES, model, "Hello"))
    path = f"/instances/{first.rank[0]}"
    report = coordinator.admin.delete(path, params={"over_seconds": 600}).json()
    assert (report["state"], 500 < report["drain_seconds_left"] <= 600) == ("draining", True)
    go_on = request_body(RESPONSES, model, "Go on", previous_response_id=first.documents[0]["id"])
    for _ in range(4):
        assert coordinator.post(RESPONSES, go_on).rank == first.rank
        assert coordinator.post(RESPONSES, request_body(RESPONSES, model, prose(30))).rank != first.rank
    coordinator.admin.delete(path, params={"over_seconds": 0.1})
    eventually(lambda: coordinator.admin.get(path).status_code == 404)


def test_replicas_share_a_cordon_across_restarts_and_say_where_they_differ(vllm, model, cleanup, tmp_path):
    kept, cordoned, extra, port = vllm(), vllm(), vllm(), free_ports()
    settings = {"conductor": {"urls": [local_url(port)]}, "models": [model_of(kept, cordoned)]}

    def start_conductor():
        server = Server.module("coordinator.conductor", "--port", port, "--snapshot-file", tmp_path / "index")
        return cleanup.enter_context(server).wait_ready(f"{local_url(port)}/health")

    def placements(coordinator):
        replies = [coordinator.post(COMPLETIONS, request_body(COMPLETIONS, model, prose(20))) for _ in range(8)]
        return {(reply.rank[0], reply.reason) for reply in replies}

    conductor = start_conductor()
    first, second = Coordinator(**settings), Coordinator(**settings)
    with first, second:
        for each in (first, second):
            each.wait_serving(kept, cordoned)
        first.admin.post(f"/instances/{cordoned.id}/cordon")
        assert placements(first) == placements(second) == {(kept.id, "cold")}
        assert second.state(cordoned) == "cordoned"

        first.reload(scheduler={"policy": "round_robin"})
        eventually(lambda: "replicas differ on scheduler.policy" in second.log())
        (conflict,) = second.admin.get("/replicas").json()["conflicts"]
        assert (conflict["in_force"], first.metric("replica_conflicts")) == ("predicted_latency", 1)
        (trouble,) = second.admin.get("/status").json()["troubles"]
        assert trouble["summary"] == "replicas differ on scheduler.policy"
        assert all(f"{value} on {replica}" in trouble["detail"] for replica, value in conflict["values"].items())
        assert trouble["detail"].endswith("predicted_latency is in force. Give them one config.")
        assert first.admin.post("/instances", json=extra.config()).is_success
        assert placements(second) == {(kept.id, "cold")}
        second.reload(scheduler={"policy": "round_robin"})
        eventually(lambda: placements(second) == {(kept.id, "round_robin")})
        eventually(lambda: not second.admin.get("/status").json()["troubles"])

    conductor.stop()
    start_conductor()
    with Coordinator(**settings) as restarted:
        restarted.wait_serving(kept)
        assert restarted.state(cordoned) == "cordoned"
        assert placements(restarted) == {(kept.id, "cold")}


def test_a_lone_serve_keeps_a_cordon_across_a_restart_and_can_drain_its_last_instance(vllm, model):
    kept, cordoned = vllm(), vllm()
    settings = {"listen": {"port": free_ports(), "processes": 1}, "models": [model_of(kept, cordoned)]}
    with Coordinator(**settings) as first:
        first.wait_serving(kept, cordoned)
        for engine, action in ((kept, "cordon"), (cordoned, "cordon"), (kept, "uncordon")):
            assert first.admin.post(f"/instances/{engine.id}/{action}").is_success
        first.server.process.kill()
        eventually(lambda: is_free(settings["listen"]["port"]))
    with Coordinator(**settings) as second:
        second.wait_serving(kept)
        eventually(lambda: second.state(cordoned) == "cordoned")
        body = request_body(COMPLETIONS, model, prose(20))
        second.admin.delete(f"/instances/{kept.id}", params={"over_seconds": 600})
        assert (second.post(COMPLETIONS, body).rank[0], second.probe("/readyz")) == (kept.id, 200)
        second.admin.delete(f"/instances/{kept.id}", params={"over_seconds": 0.1})
        eventually(lambda: not second.report(kept))
        assert second.post(COMPLETIONS, body).status == 503
