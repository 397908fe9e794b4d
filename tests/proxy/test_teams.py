"""A team's limits, its priority, and the header with which a gateway names it."""

import asyncio

import msgspec
import pytest

from coordinator.config.schema import Config
from coordinator.core.placement import Refusal
from coordinator.ipc.conductor import Place, Refused
from tests.proxy.wire import completion, whole

COMPLETIONS = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def key(secret="k"):
    return {"x-api-key": secret}


def answer(prompt=1, output=1):
    return whole(completion("a", "stop") | {"usage": {"prompt_tokens": prompt, "completion_tokens": output}})


async def ask(rig, body=None, headers=None, path=COMPLETIONS, script=None):
    rig.scripts = [script or answer()]
    return await rig.client.post(path, json=body or {"prompt": [5]}, headers=key() if headers is None else headers)


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize("conductor", [True, False])
async def test_prompt_and_output_are_charged_and_a_reload_refills_nothing(rig, conductor):
    team = {"name": "team", "key": "k", "tokens_per_minute": 60}
    await rig.start({}, conductor=conductor, api_keys=[team, {"name": "team", "key": "new"}])
    failed = await ask(rig, {"prompt": [5] * 50}, script=whole({"error": "no"}, 400))
    assert failed.status_code == 400
    served = await ask(rig, {"prompt": [5] * 50}, script=answer(50, 1000))
    assert served.status_code == 200, "the failed request was given its tokens back"
    assert (served.headers["x-ratelimit-limit-tokens"], served.headers["x-ratelimit-remaining-tokens"]) == ("60", "10")
    rig.config = msgspec.structs.replace(
        rig.config, api_keys=msgspec.convert({"api_keys": [team | {"tokens_per_minute": 120}]}, Config).api_keys
    )
    assert refusal(await ask(rig, headers=key("new"))) == (429, "token_limit_exceeded")
    rig.publish()
    reply = await ask(rig, HELLO, path="/v1/messages")
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (
        429,
        "error",
        "rate_limit_error",
    )
    assert 400 < int(reply.headers["retry-after"]) < 500 and reply.headers["x-ratelimit-remaining-tokens"] == "0"
    assert (await ask(rig, HELLO, path="/v1/messages/count_tokens")).status_code == 200


async def test_what_could_never_fit_is_told_not_to_retry(rig):
    await rig.start({}, api_keys=[{"name": "team", "key": "k", "tokens_per_minute": 100, "max_open_requests": 4}])
    for path, body, code in [
        (COMPLETIONS, {"prompt": [5] * 101}, "token_limit_exceeded"),
        (COMPLETIONS, {"prompt": [[5] * 40] * 3}, "token_limit_exceeded"),
        (COMPLETIONS, {"prompt": [[5]] * 5}, "too_many_open_requests"),
        (COMPLETIONS, {"prompt": [[5]] * 2, "n": 3}, "too_many_open_requests"),
        ("/v1/embeddings", {"input": ["a"] * 5}, "too_many_open_requests"),
    ]:
        reply = await ask(rig, body, path=path)
        assert refusal(reply) == (429, code)
        assert reply.headers["x-should-retry"] == "false" and "retry-after" not in reply.headers
    assert not rig.requests
    assert (await ask(rig, {"prompt": [[5]] * 4})).status_code == 200


async def test_a_batch_uses_the_request_rate_of_all_its_prompts(rig):
    await rig.start({}, api_keys=[{"name": "team", "key": "k", "requests_per_second": 1, "burst": 10}])
    assert (await ask(rig)).headers["x-ratelimit-remaining-requests"] == "9"
    assert (await ask(rig, {"prompt": [[5]] * 200})).status_code == 200
    reply = await ask(rig)
    assert refusal(reply) == (429, "rate_limit_exceeded") and reply.headers["x-ratelimit-limit-requests"] == "10"
    assert 30 < int(reply.headers["retry-after"]) <= 60, "the SDKs ignore a longer one"


@pytest.mark.parametrize("rate", [1e-300, 5e-324])
async def test_a_tiny_request_rate_allows_one_request_and_then_names_a_finite_wait(rig, rate):
    await rig.start({}, api_keys=[{"name": "team", "key": "k", "requests_per_second": rate}])
    served, refused = await ask(rig), await ask(rig)
    assert (served.status_code, refusal(refused)) == (200, (429, "rate_limit_exceeded"))
    assert (refused.headers["retry-after"], refused.headers["x-ratelimit-reset-requests"]) == (f"{2**31}", f"{2**31}s")


async def test_a_request_that_is_left_during_its_admission_holds_nothing(rig):
    await rig.start({}, api_keys=[{"name": "team", "key": "k", "max_open_requests": 1}])
    await rig.until(lambda: rig.proxy.core.conductor.links.admits_claims)
    rig.delayed = [(rig, None)]
    asking = asyncio.create_task(ask(rig))
    await rig.until(lambda: len(rig.delayed) > 1 and rig.proxy.requests.open)
    asking.cancel()
    await rig.until(lambda: not rig.proxy.requests.open)
    del rig.delayed[0]
    rig.place_delayed()
    assert (await ask(rig)).status_code == 200


async def test_the_longest_wait_reaches_the_conductor_and_its_refusal_the_client(rig):
    await rig.start({}, api_keys=[{"name": "team", "key": "k", "max_queue_seconds": 5}])
    rig.delayed = []
    asking = asyncio.create_task(ask(rig))
    await rig.until(lambda: rig.delayed)
    link, place = rig.delayed[0]
    assert isinstance(place, Place) and place.demand.max_wait_seconds == 5
    link.send(Refused(place.ticket, Refusal("wait_too_long", 7)))
    reply = await asking
    assert refusal(reply) == (429, "wait_too_long") and reply.headers["retry-after"] == "7"


async def test_a_key_sees_and_uses_only_its_models(rig):
    keys = [{"name": "team", "key": "k", "models": ["m"]}, {"name": "tuned", "key": "t", "models": ["sql"]}]
    await rig.start({"adapters": ("sql", "math")}, {"model": "other"}, api_keys=keys)
    for secret, allowed in [("k", {"m", "sql", "math"}), ("t", {"sql"})]:
        listed = (await rig.client.get("/v1/models", headers=key(secret))).json()["data"]
        assert {card["id"] for card in listed} == allowed
        for model in ("m", "sql", "math", "other"):
            reply = await ask(rig, {"model": model, "prompt": [5]}, key(secret))
            assert reply.status_code == 200 if model in allowed else refusal(reply) == (403, "model_not_allowed")
            assert model in allowed or f"may not use model {model!r}" in reply.text
    form = await rig.client.post(
        "/v1/audio/transcriptions", data={"model": "other"}, files={"file": b"x"}, headers=key()
    )
    assert refusal(form) == (403, "model_not_allowed")


@pytest.mark.parametrize(
    ("order", "client_priority", "sent"),
    [("none", False, None), ("none", True, -100), ("lower_first", False, 10), ("higher_first", True, 90)],
)
async def test_which_priority_reaches_the_engine(rig, order, client_priority, sent):
    keys = [{"name": "team", "key": "k", "priority": 10}]
    await rig.start({"priority_order": order}, api_keys=keys, scheduler={"client_priority": client_priority})
    await ask(rig, {"prompt": [5], "priority": -100}, key() | {"x-vllm-priority": "-7"})
    assert rig.requests[0].get("priority") == sent
    assert (b"x-vllm-priority: -7" in rig.heads[0]) == client_priority
    await ask(rig, HELLO, path="/v1/messages")
    assert (b"x-vllm-priority: " in rig.heads[1]) == (order != "none")


async def test_only_a_gateway_names_a_team(rig):
    keys = [
        {"name": "gateway", "key": "g", "gateway": True},
        {"name": "team", "key": "k"},
        {"name": "search", "models": ["other"]},
        {"name": "*", "requests_per_second": 0.001},
    ]
    await rig.start({}, api_keys=keys, listen={"team_header": "X-Team"})
    for secret, named, status, team in [
        ("k", "search", 200, "team"),
        ("g", "search", 403, "search"),
        ("g", "", 200, "gateway"),
        ("g", "new", 200, "new"),
        ("g", "new", 429, "new"),
        ("g", "größer", 200, "größer"),
        ("g", "x" * 129, 400, None),
        ("wrong", "search", 401, None),
    ]:
        reply = await ask(rig, headers=key(secret) | {"x-team": named.encode()})
        assert (reply.status_code, rig.last_record().key_name) == (status, team)


async def test_a_gateway_with_no_key_keeps_its_credentials_for_the_engine(rig):
    await rig.start({}, listen={"team_header": "x-team"})
    await ask(rig, headers={"authorization": "Bearer engines"})
    assert rig.last_record().key_name == "unnamed" and b"Bearer engines" in rig.heads[0]
