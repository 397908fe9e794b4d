"""When the hit rate drops, the request's record, the metrics and the status page say why."""

import itertools

import pytest

from tests.support.client import CHAT, COMPLETIONS, MESSAGES, prose, request_body
from tests.support.waiting import eventually

_ids = itertools.count()


def record_of(coordinator, path, body, headers=None):
    """A function, since the record may gain the message that diverged a moment later."""
    name = f"miss-{next(_ids)}"
    assert coordinator.post(path, body, {"x-request-id": name, **(headers or {})}).status == 200
    return lambda: coordinator.admin.get(f"/requests/{name}").json()


def test_a_cordon_a_clear_a_dead_rank_and_a_removal_are_told_apart(serve, vllm, model):
    first, second = vllm(), vllm()
    coordinator = serve(first, second)

    def unseen():
        """The template's default system prompt would begin with a block that other tests' engines have lost."""
        return request_body(CHAT, model, "") | {"messages": [{"role": "system", "content": prose(300)}]}

    def held_by(engine):
        body = unseen()
        engine.warm(0, engine.prompt_ids("chat", body))
        eventually(lambda: coordinator.hits(body))
        return body

    def check(body, cause):
        eventually(lambda: coordinator.explain(body)["miss_cause"] == cause)
        assert record_of(coordinator, CHAT, body)()["miss_cause"] == cause
        eventually(lambda: coordinator.metric("cache_misses_total", model=model, cause=cause) == 1)

    check(unseen(), "new_prefix")
    body = held_by(second)
    second.clear(0)
    check(body, "cleared")

    bodies = [held_by(first) for _ in range(3)]
    coordinator.admin.post(f"/instances/{first.id}/cordon").raise_for_status()
    check(bodies[0], "cordoned")
    coordinator.admin.post(f"/instances/{first.id}/uncordon").raise_for_status()
    first.kill()
    eventually(lambda: coordinator.state(first) == "down")
    check(bodies[1], "rank_down")
    serve(second)
    check(bodies[2], "rank_removed")


@pytest.mark.parametrize(
    ("path", "index", "part"), [(CHAT, 0, "system"), (MESSAGES, None, "system"), (COMPLETIONS, None, "prompt")]
)
def test_a_timestamp_is_traced_to_its_team_and_its_message(serve, vllm, model, path, index, part):
    keys = [{"name": name, "key": f"{name}-key"} for name in ("stamping", "steady")]
    coordinator = serve(vllm(version="0.32.0"), api_keys=keys)
    rules, task = prose(200), prose(300)

    def send(team, time):
        system = f"The time is {time}. {rules}"
        body = request_body(path, model, f"{system} {task}" if path == COMPLETIONS else task)
        if path == CHAT:
            body["messages"].insert(0, {"role": "system", "content": system})
        elif path == MESSAGES:
            body["system"] = system
        return record_of(coordinator, path, body, {"authorization": f"Bearer {team}-key"})

    # Each of the two front ends compares what it has seen itself, so one of these follows another.
    records = [send("stamping", time) for time in ("9:14", "10:15:07", "11:02")]
    record = next(each for each in records if each()["divergence"])
    eventually(lambda: record()["divergence"]["role"] == part)
    found = record()["divergence"]
    assert (record()["miss_cause"], found["message_index"]) == ("diverged", index)
    assert found["position"] < 16 and 450 < found["lost_tokens"] < record()["prompt_tokens"]
    assert records[0]()["miss_cause"] == "new_prefix"
    assert send("steady", "noon")()["divergence"] is None

    # By now a front end has seen this place before, and names it without a search.
    records += [send("stamping", time) for time in ("2:30", "3:45", "4:50", "5:55")]
    eventually(lambda: {each()["divergence"]["role"] for each in records if each()["divergence"]} == {part})
    lost = [each()["divergence"]["lost_tokens"] for each in records if each()["divergence"]]
    labels = {"model": model, "key": "stamping", "part": part}
    eventually(lambda: coordinator.metric("diverged_tokens_total", **labels) == sum(lost))
    assert coordinator.metric("diverged_requests_total") == len(lost)
    eventually(lambda: f"diverged_in={part}" in coordinator.log())
    assert rules[:30] not in coordinator.log() + coordinator.admin.get("/status").text


def test_an_explanation_names_the_decode_rank_and_warns_of_a_prompt_that_does_not_fit(serve, vllm, model):
    prefill, decode = vllm(role="prefill", max_model_len=512), vllm(role="decode", max_model_len=512)
    coordinator = serve(prefill, decode, scheduler={"skip_prefill": False})

    def explain(tokens, **fields):
        return coordinator.explain({"model": model, "prompt": [5] * tokens, **fields})

    assert (explain(500, max_tokens=12)["decode"], explain(500, max_tokens=12)["warnings"]) == (
        {"instance": decode.id, "dp_rank": 0},
        [],
    )
    (warning,) = explain(500, max_tokens=13)["warnings"]
    assert decode.id in warning and "512" in warning and "13" in warning
    assert len(explain(600)["warnings"]) == 2


def test_the_openapi_document_names_every_field_of_an_explanation(serve, vllm, model):
    coordinator = serve(vllm())
    document = coordinator.admin.get("/openapi.json").json()
    schema = document["paths"]["/explain"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    schema = document["components"]["schemas"].get(schema.get("$ref", "").rpartition("/")[2], schema)
    explanation = coordinator.explain({"model": model, "prompt": "Hello"})
    assert schema.get("properties", {}).keys() >= explanation.keys(), schema
