"""Follow-up turns return to their rank when our token ids are wrong, cut short or missing."""

import asyncio
import json
import zlib

import pytest

from coordinator import Router
from tests.support.client import CHAT, MESSAGES, RESPONSES, Call, prose
from tests.support.serving import model_of
from tests.support.waiting import eventually

IMAGE_TOKENS = 700
IMAGE_TYPES = ("image_url", "image", "input_image")
IMAGES = {
    CHAT: lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    MESSAGES: lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    RESPONSES: lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
}


def chat(path, model, number, opening, turns=0, **more):
    """Each number has a system prompt of its own, since a shared one would draw all to one idle rank."""
    messages = [{"role": "user", "content": opening}]
    for turn in range(turns):
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": prose(60, turn)}]
    if path == RESPONSES:
        return {"model": model, "input": messages, "instructions": str(number), "max_output_tokens": 2} | more
    if path == MESSAGES:
        return {"model": model, "messages": messages, "system": str(number), "max_tokens": 2} | more
    return {"model": model, "messages": [{"role": "system", "content": str(number)}, *messages], "max_tokens": 2} | more


def seeing(engine):
    """Makes the stand-in turn each image into tokens of its own."""

    def as_text(value):
        if isinstance(value, dict) and value.get("type") in IMAGE_TYPES:
            kind = "input_text" if value["type"] == "input_image" else "text"
            return {"type": kind, "text": prose(IMAGE_TOKENS, zlib.crc32(json.dumps(value).encode()))}
        return value

    ids = engine.prompt_ids
    engine.prompt_ids = lambda route, body: ids(route, json.loads(json.dumps(body), object_hook=as_text))
    return engine


def follow(coordinator, engine, path, bodies_of):
    """Four conversations of three turns. Returns the last reply."""
    homes = [coordinator.post(path, bodies_of(number, 0)).rank for number in range(4)]
    assert len(set(homes)) > 1
    for turn in (1, 2):
        for number in (2, 0, 3, 1):
            earlier = len(engine.prompt_ids(engine.routes[path], bodies_of(number, turn - 1))) // 16 * 16
            body = bodies_of(number, turn)
            eventually(lambda body=body, earlier=earlier: earlier in coordinator.hits(body).values())
            reply = coordinator.post(path, body)
            assert (reply.rank, reply.reason, reply.predicted) == (homes[number], "content_match", earlier)
            assert engine.requests[-1].cached_tokens >= earlier - 16
    return reply


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_past_an_image(serve, vllm, model, path):
    engine = seeing(vllm(dp_size=4))
    coordinator = serve(engine)

    def body(number, turn, image="AAAA"):
        words = {"type": "input_text" if path == RESPONSES else "text", "text": "Look"}
        return chat(path, model, number, [IMAGES[path](image * 50_000), words], turn, stream=number > 1)

    follow(coordinator, engine, path, body)
    other_image = coordinator.explain(body(0, 2, "BBBB"))
    assert max(each["cached_tokens"] for each in other_image["candidates"]) == 0
    assert other_image["prompt_tokens"] < 1000
    assert not coordinator.samples("wrong_renderings_total")


@pytest.mark.parametrize("handoff", ["nixl", "bootstrap"])
def test_to_the_prefill_rank_of_a_pair(serve, vllm, sglang, model, handoff):
    kind = sglang if handoff == "bootstrap" else vllm
    prefill, decode = (seeing(kind(role=role, handoff=handoff, dp_size=4)) for role in ("prefill", "decode"))

    def body(number, turn):
        return chat(CHAT, model, number, [IMAGES[CHAT]("AAAA")], turn, stream=number > 1)

    assert follow(serve(prefill, decode), prefill, CHAT, body).rank[0] == prefill.id


def test_with_no_tokenizer(serve, sglang, model, tmp_path):
    engine = sglang(dp_size=4, has_tokenize=False, model="untokenized")
    coordinator = serve(engine, wait=False, models=[model_of(engine, tokenizer=str(tmp_path))])
    eventually(lambda: coordinator.report(engine).get("token_source") == "none", 60)
    eventually(lambda: all(rank["stream"]["state"] == "live" for rank in coordinator.sync(engine.id)["ranks"]))
    engine.wait_subscribed()
    follow(coordinator, engine, CHAT, lambda number, turn: chat(CHAT, engine.model, number, prose(300, number), turn))


def test_a_wrong_rendering_is_followed_counted_and_named(serve, vllm, model):
    engine = vllm(dp_size=4)
    ids = engine.prompt_ids
    engine.prompt_ids = lambda route, body: [5] * 3 * bool(body.get("documents")) + ids(route, body)
    coordinator = serve(engine)
    assert coordinator.post(CHAT, chat(CHAT, model, 9, prose(100))).status == 200

    def body(number, turn):
        return chat(CHAT, model, number, prose(300, number), turn, documents=[{"text": "a"}])

    assert follow(coordinator, engine, CHAT, body).headers["x-kv-rendering-differs"] == "documents"
    eventually(lambda: coordinator.metric("wrong_renderings_total", feature="documents") == 12)
    assert sum("because of its documents" in line for line in coordinator.warnings(engine)) == 1
    (instance,) = coordinator.admin.post("/doctor").json()["instances"]
    (finding,) = [each for each in instance["findings"] if each.get("cause") == "wrong_rendering"]
    assert "12 live requests" in finding["message"] and "documents" in finding["message"]


def test_in_the_library_with_no_report_from_its_caller(vllm, model):
    engine = seeing(vllm(dp_size=4))

    async def ask(router, number, turn):
        async with router.route(chat(CHAT, model, number, [IMAGES[CHAT]("AAAA")], turn)) as placement:
            call = Call(placement.url, placement.path, placement.body, placement.headers)
            return placement, (await asyncio.to_thread(call.finish)).reported

    async def converse():
        async with Router([engine.url]) as router:
            homes = [(await ask(router, number, 0))[0].dp_rank for number in range(3)]
            assert len(set(homes)) > 1
            for number in (2, 0, 1):
                placement, reported = await ask(router, number, 1)
                assert (placement.dp_rank, placement.reason) == (homes[number], "content_match")
                assert reported >= IMAGE_TOKENS

    asyncio.run(converse())
