"""Motor's controller can keep the fleet up to date."""

import pytest

from engine_adapters.discovery.facts import EngineFacts


def instance(number, *addresses, role="prefill"):
    return {"id": number, "role": role, "endpoints": [{"id": i, "address": a} for i, a in enumerate(addresses)]}


async def refresh(client, event, *instances):
    return await client.post("/instances/refresh", json={"event": event, "instances": list(instances)})


async def test_set_add_and_del_touch_only_motors_instances(admin):
    client, runtime = admin(models=[{"instances": [{"url": "http://own:1"}]}])
    members = runtime.membership.members
    assert (await refresh(client, "set", instance(1, "a:1"), instance(10, "b:1", role="union"))).json()[
        "status"
    ] == "success"
    await refresh(client, "add", instance(2, "c:1", role="decode"), instance(3, "own:1"))
    roles = {name: member.wanted.instance.role for name, member in members.items()}
    assert roles == {"own:1": None, "motor-1-0": "prefill", "motor-10-0": "mixed", "motor-2-0": "decode"}
    await refresh(client, "del", {"id": 1})
    await refresh(client, "pause", {"id": 2})
    assert {name: member.cordoned for name, member in members.items()} == {
        "own:1": False,
        "motor-10-0": False,
        "motor-2-0": True,
    }
    await refresh(client, "set")
    assert list(members) == ["own:1"]


async def test_the_controllers_endpoints_become_ranks_with_the_shared_settings(admin):
    client, runtime = admin(motor_instances={"handoff": "ascend_pull", "kv_events": {"endpoint": "tcp://*:7000"}})
    pod = {
        "0": {"id": 0, "ip": "fd00::1", "business_port": "8000", "status": "normal"},
        "1": {"id": 1, "ip": "fd00::1", "business_port": "8001", "kv_events_port": 7500},
        "2": {"id": 2, "ip": "fd00::1", "business_port": "8002", "headless": True},
    }
    assert (await refresh(client, "add", {"id": 1, "role": "prefill", "endpoints": {"fd00::1": pod}})).is_success
    for member in runtime.membership.members.values():
        runtime.membership.discovered(member, EngineFacts(served_names=("m",)))
    assert [
        (one.url, one.handoff, [(rank.dp_rank, rank.pin, rank.events.endpoint) for rank in one.ranks])
        for one in runtime.membership.view().instances.values()
    ] == [
        ("http://[fd00::1]:8000", "ascend_pull", [(0, 0, "tcp://[fd00::1]:7000")]),
        ("http://[fd00::1]:8001", "ascend_pull", [(1, 0, "tcp://[fd00::1]:7500")]),
    ]


@pytest.mark.parametrize(
    "bad", [instance(2, "b:x"), instance(2, "b:1", role="x"), instance(1, "b:1"), instance(2, "a:1"), {"id": "x"}]
)
async def test_a_bad_event_changes_nothing(admin, bad):
    client, runtime = admin()
    assert (await refresh(client, "set", instance(1, "a:1"), bad)).status_code in (400, 409)
    assert not runtime.membership.members


async def test_readiness_lets_the_controller_through_to_an_empty_fleet(admin):
    client, runtime = admin()
    assert (await client.get("/readiness")).json()["ready"] is False
    runtime.stopping = True
    assert (await client.get("/readiness")).status_code == 503
