"""A stored response stays its tenant's, whatever its id and however long ago it was made."""

import json
import re

import pytest

from coordinator.routing.response_owners import ResponseOwners
from engine_adapters.handoff import callback_request_id
from tests.proxy.wire import whole

KEYS = [{"name": name, "key": name, "cache_salt": f"{name}-salt"} for name in ("red", "blue")]
KEYS += [{"name": "plain", "key": "plain"}]


async def who_may_continue(rig, response_id):
    rig.scripts = [whole({"id": "resp_next"})] * len(KEYS)
    body = {"input": "Again", "previous_response_id": response_id}
    replies = {
        key["name"]: await rig.client.post("/v1/responses", json=body, headers={"x-api-key": key["key"]})
        for key in KEYS
    }
    assert {reply.status_code for reply in replies.values()} <= {200, 404}
    return [name for name, reply in replies.items() if reply.status_code == 200]


@pytest.mark.parametrize("response_id", ["my chat", "a/b", 'say "潮"\\'])
async def test_any_id_has_its_owner_recorded(rig, response_id):
    await rig.start(api_keys=KEYS)
    rig.scripts = [whole({"id": response_id, "output": [{"id": "msg_1"}]})]
    await rig.client.post("/v1/responses", json={"input": "Hi"}, headers={"x-api-key": "red"})
    assert await who_may_continue(rig, response_id) == ["red"]


@pytest.mark.parametrize(
    ("owner", "chosen"), [("red", None), ("plain", None), ("blue", "a b/" + "c" * 2000)], ids=range(3)
)
async def test_the_id_of_a_retry_is_bound_to_its_owner_too(rig, owner, chosen):
    await rig.start(api_keys=KEYS)
    rig.scripts = [[None], whole({})]
    await rig.client.post("/v1/responses", json={"input": "Hi", "request_id": chosen}, headers={"x-api-key": owner})
    first, second = (request["request_id"] for request in rig.requests)
    assert first != second and re.fullmatch(f"{chosen or 'resp_[0-9a-f]{32}'}-[0-9a-f]{{16}}", second)
    rig.proxy.core._owners = ResponseOwners()
    rig.publish()
    assert await who_may_continue(rig, second) == [owner]


def test_an_id_from_an_earlier_run_keeps_its_meaning():
    owners = ResponseOwners()
    owners.ids_are_bound = True
    assert [owners.is_another_tenants("resp_1-01234567e9d24f31", tenant) for tenant in ("t", "u", None)] == [
        False,
        True,
        True,
    ]
    assert not owners.is_another_tenants("resp_" + "0" * 32, "t")


async def test_the_id_that_a_layerwise_hand_off_chooses_is_bound_too(rig):
    await rig.start(api_keys=KEYS)
    core, secret = rig.proxy.core, "f" * 32
    request = core.read("responses", core.parse(b'{"input": "Hi"}'), rig.config.api_keys[0])
    edits = request.api.shared_id_edits(request.body.fields, secret)
    (sent,) = {json.loads(request.body_for(each, 0, edits).content)["request_id"] for each in rig.instances}
    assert callback_request_id({"request_id": f"{sent}_0"}) == secret
    assert await who_may_continue(rig, sent) == ["red"]
