"""While a fleet is upgraded, this release's processes share conductors with those of the first release."""

from typing import get_args, get_type_hints

import msgspec
import pytest

from coordinator.config.schema import Scheduling
from coordinator.core.blocks import block_hashes
from coordinator.core.fleet import Instance, InstanceState, Rank
from coordinator.core.placement import MissCause, Refusal
from coordinator.ipc.conductor import SetFleet, StreamState, to_conductor
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.prompts import Prompts
from coordinator.routing.request import RouteRequest
from tests.scheduler.rig import Rig, demand, fresh, instance

RELEASED_SCHEDULING = {
    "policy": "load_balance",
    "shadow_policy": "round_robin",
    "max_queue_length": 5,
    "max_queue_seconds": 6.0,
    "client_priority": True,
    "kv_affinity": {"mode": "load_gated"},
}
IDS = list(range(40))


def test_a_released_conductor_is_sent_no_setting_that_it_would_refuse():
    scheduling = msgspec.convert(RELEASED_SCHEDULING, Scheduling)
    frame = msgspec.msgpack.encode(SetFleet([], scheduling))
    assert msgspec.msgpack.decode(frame)[2].keys() == RELEASED_SCHEDULING.keys()
    assert to_conductor.decode(frame).scheduling == scheduling


@pytest.mark.parametrize(
    ("choices", "released"),
    [
        (InstanceState, "serving cordoned draining tripped down"),
        (StreamState, "off connecting replaying live silent"),
        # `wait_too_long` answers only a request with `max_wait_seconds`, which the release never sends.
        (get_type_hints(Refusal)["cause"], "no_instance queue_full queue_timeout wait_too_long"),
        (MissCause, "new_prefix evicted traded_for_load silent_rank tokenizer_disagreement"),
    ],
)
def test_no_choice_on_the_link_has_a_value_that_the_release_would_refuse(choices, released):
    """It would close the link. A new value needs a new field."""
    assert set(get_args(choices)) == set(released.split())


def test_a_new_miss_cause_reaches_a_released_front_end_as_a_new_prefix():
    rig, prompt = Rig(instance("a"), instance("b")), fresh(5)
    rig.store(("a", 0), prompt)
    rig.set_fleet(instance("a", state="cordoned"), instance("b"))
    placement = rig.place(demand(prompt))
    released = msgspec.defstruct("Placement", [("miss_cause", MissCause)])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(placement), type=released).miss_cause == "new_prefix"
    assert placement.exact_miss_cause == "cordoned"
    assert msgspec.structs.replace(placement, miss_detail="from_a_later_release").exact_miss_cause == "new_prefix"


async def tokenized(own_dialects, conductors_dialect):
    instances = [
        Instance(id=name, url="http://engine", model="m", ranks=(Rank(0, 0),), block_size=16, dialect=name)
        for name in own_dialects
    ]
    prompts, request = Prompts(engines=None), RouteRequest("completions", JsonBody.of({"prompt": IDS}), "m")
    prompts.configure((), Catalog((), instances))
    await prompts.tokenize(request, [(conductors_dialect, 16)])
    return request


async def test_a_dialect_that_the_conductor_knows_by_its_released_name_still_gets_block_hashes():
    request = await tokenized(["vllm-0.32.0"], "vllm-0.31.0")
    assert [(keys.dialect, keys.hashes) for keys in request.keys] == [("vllm-0.31.0", block_hashes(IDS, 16))]
    assert list(request.prompts) == ["vllm-0.32.0"]


async def test_among_several_dialects_none_is_guessed():
    assert (await tokenized(["vllm-0.32.0", "sglang-0.5.23"], "vllm-0.31.0")).keys == ()
