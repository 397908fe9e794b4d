"""When a request skips the prefill instance. A step takes 20 ms here, as do 200 tokens."""

import pytest
from msgspec.structs import replace

from coordinator.core.fleet import Rank
from coordinator.scheduler.decode_alone import LEAST_SAMPLES
from tests.scheduler.rig import BASE_SECONDS, TOKEN_SECONDS, Rig, demand, fresh, instance

PREFILL, DECODE, OTHER_DECODE = ("p", 0), ("d", 0), ("d", 1)


def taught(handoff="nixl", decode=None, samples=LEAST_SAMPLES, **settings):
    halves = instance("p", role="prefill", handoff=handoff), instance("d", 2, role="decode", handoff=handoff)
    rig = Rig(halves[0], decode or halves[1], **settings)
    for number in range(samples):
        request = demand(fresh(1 + 10 * (number % 8)))
        assert rig.place(request, "lesson").rank == PREFILL
        rig.now += BASE_SECONDS + TOKEN_SECONDS * request.prompt_tokens
        rig.first_token("lesson")
        rig.release("lesson", succeeded=False)
        rig.now += 1
    return rig


def test_a_short_prompt_goes_to_a_decode_rank_alone_and_a_long_one_does_not():
    rig = taught()
    assert rig.place(demand(fresh(50))).decode_rank is not None
    assert rig.explain(demand(fresh(1))).decode_rank is None
    placement = rig.place(demand(fresh(1)), "short")
    assert (placement.rank[0], placement.decode_rank) == ("d", None)
    assert (rig.load(placement.rank).prefill_tokens, rig.load(PREFILL).in_flight) == (101, 1)


def test_a_long_prompt_goes_to_the_decode_rank_that_has_it_if_little_is_new():
    rig, blocks = taught(), fresh(50)
    rig.store(OTHER_DECODE, blocks)
    placement = rig.explain(demand(blocks, tail=50))
    assert (placement.rank, placement.decode_rank, placement.cached_tokens) == (OTHER_DECODE, None, 5000)
    assert rig.explain(demand(blocks + fresh(20))).rank == PREFILL


@pytest.mark.parametrize("fields", [{"hybrid": True}, {"ranks": (Rank(0, 0),)}], ids=["hybrid", "no events"])
def test_a_hit_that_is_not_sure_does_not_count(fields):
    rig, blocks = taught(decode=replace(instance("d", role="decode"), **fields)), fresh(50)
    request = demand(blocks, tail=50)
    if "hybrid" in fields:
        rig.store(DECODE, blocks)
    else:
        rig.index.routed(DECODE, request, request.keys[0], rig.now)
        rig.index.served(DECODE, request, request.keys[0], 0, None, rig.now)
    assert rig.explain(replace(request, handoff=False)).cached_tokens > 4800
    assert rig.explain(request).rank == PREFILL


@pytest.mark.parametrize(
    "options",
    [{"handoff": "bootstrap"}, {"skip_prefill": False}, {"policy": "round_robin"}, {"samples": LEAST_SAMPLES // 2}],
    ids=str,
)
def test_otherwise_even_a_short_prompt_is_split(options):
    assert taught(**options).place(demand(fresh(1))).decode_rank is not None
