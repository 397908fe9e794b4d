"""vLLM caches an image under its client's `uuid` whatever the salt, so tenants must not be able to share one."""

from tests.e2e.test_conversations import seeing
from tests.support.client import CHAT


def test_each_tenant_s_uuids_reach_the_engine_as_its_own(serve, vllm, model):
    engine = seeing(vllm())
    keys = [{"name": name, "key": f"{name}-secret", "cache_salt": f"{name}-salt"} for name in ("red", "blue")]
    coordinator = serve(engine, api_keys=[*keys, {"name": "plain", "key": "plain-secret"}])

    def received(key, uuid="plan", data="AAAA"):
        image = {"type": "image_url", "image_url": data and {"url": f"data:image/png;base64,{data}"}}
        parts = [{"type": "text", "text": "Où?"}, image | {"uuid": uuid}]
        body = {"model": model, "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        assert coordinator.post(CHAT, body, {"authorization": f"Bearer {key}-secret"}).status == 200
        text, named = engine.requests[-1].body["messages"][0]["content"]
        name = named.pop("uuid")
        assert (text, named) == (parts[0], image)
        return name

    red = received("red")
    assert red == received("red", data=None) == received("red", data="A" * 400_000)
    assert received("plain") == "plan"
    assert len({"plan", red, received("blue"), received("blue", red), received("red", "other")}) == 5

    before, messages = len(engine.requests), [{"role": "user", "content": [{"image_url": None, "uuid": ["plan"]}]}]
    refused = coordinator.post(CHAT, {"model": model, "messages": messages}, {"authorization": "Bearer red-secret"})
    assert (refused.status, len(engine.requests)) == (400, before)
    assert '"uuid"' in refused.error["error"]["message"]
