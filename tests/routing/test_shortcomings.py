from coordinator.core.fleet import Instance, Rank
from coordinator.routing.body import JsonBody
from coordinator.routing.request import RouteRequest
from coordinator.routing.shortcomings import Shortcomings

FLEET = [Instance(id=name, model="m", url="http://engine", ranks=(Rank(0, 0),), block_size=16) for name in "abc"]


def test_each_refusal_counts_for_its_own_adapter_and_for_a_minute():
    known = Shortcomings()
    sql, other = (RouteRequest("chat", JsonBody.of({}), "m", adapter) for adapter in ("sql", "other"))
    assert known.refused(sql, FLEET[0], "adapter", FLEET, 0) == (("a", 0),)
    assert known.refused(sql, FLEET[1], "adapter", FLEET, 30) == (("a", 0), ("b", 0))
    assert known.ranks_to_avoid(other, FLEET, 31) == ()
    assert [known.ranks_to_avoid(sql, FLEET, now) for now in (59, 61, 91)] == [(("a", 0), ("b", 0)), (("b", 0),), ()]
