import pytest

from coordinator.config.schema import InstanceConfig
from coordinator.fleet.member import Wanted
from engine_adapters.discovery.facts import EngineFacts


def join(membership, name, model, source="admin", **settings):
    member = membership.add(source, Wanted(InstanceConfig(url=f"http://{name}", id=name, **settings), model))
    membership.discovered(member, EngineFacts())
    member.liveness.passed()
    membership.changed()
    return member


@pytest.fixture
def fleet(admin):
    client, runtime = admin(models=[{"name": "big"}, {"name": "small"}])

    async def summaries():
        return [trouble["summary"] for trouble in (await client.get("/status")).json()["troubles"]]

    join(runtime.membership, "s", "small")
    return runtime.membership, summaries


async def test_a_model_is_served_only_by_a_mixed_instance_or_a_whole_pair(fleet):
    membership, summaries = fleet
    join(membership, "p", "big", role="prefill", group="a")
    join(membership, "other", "big", role="decode", group="b")
    assert await summaries() == ["big is not served"]
    decode = join(membership, "d", "big", role="decode", group="a")
    assert await summaries() == []
    decode.liveness.state = "down"
    membership.changed()
    assert await summaries() == ["big is not served", "d is down"]


async def test_a_worker_whose_link_broke_is_missed_until_it_returns_and_one_that_drained_is_not(fleet):
    membership, summaries = fleet
    join(membership, "b", "big")
    membership.remove(join(membership, "link-w", "big", "link"))
    assert await summaries() == ["link-w has gone"]
    membership.drain(worker := join(membership, "link-w", "big", "link"))
    membership.remove(worker)
    assert await summaries() == []
