from types import SimpleNamespace

import pytest

from coordinator.admin.status_page.advice import failure_troubles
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


async def test_an_engine_that_came_back_as_another_model_is_named_though_its_peer_serves(fleet):
    membership, summaries = fleet
    join(membership, "b", "big")
    member = join(membership, "changed", "big")
    for name in ("big", "other"):
        membership.discovered(member, EngineFacts(served_names=(name,)))
    assert await summaries() == ["changed serves another model"]


async def test_a_model_that_is_scaled_to_zero_is_a_trouble_only_while_requests_wait(admin):
    client, runtime = admin(models=[{"name": "m", "autoscaling": {"wait_seconds": 90}}])
    assert (await client.get("/status")).json()["troubles"] == []
    runtime.front_ends.all[0].waiting = {"m": 2}
    (trouble,) = (await client.get("/status")).json()["troubles"]
    assert "Requests for m wait up to 90 s (2 do now)" in trouble["detail"]


async def test_pods_that_cannot_be_followed_are_a_trouble(admin):
    client, runtime = admin()
    follower = SimpleNamespace(was_tried=False, is_current=False)
    runtime.pods.sources["m"] = SimpleNamespace(follower=follower)
    assert (await client.get("/status")).json()["troubles"] == []
    follower.was_tried = True
    assert (await client.get("/status")).json()["troubles"][0]["summary"] == "the pods of m cannot be followed"


def test_failures_are_a_trouble_unless_they_are_rare_or_the_clients_own():
    counts = {("bad", "200"): 10, ("bad", "502"): 7, ("bad", "503"): 3, ("few", "500"): 2, ("refused", "429"): 90}
    (trouble,) = failure_troubles(counts | {("rare", "200"): 1000, ("rare", "500"): 9}, 30)
    assert "In the last 30 s, 10 of 20 requests for bad failed, most with status 502" in trouble.detail
