import pytest
from msgspec.structs import replace

from coordinator.core.fleet import Rank
from coordinator.core.placement import Outcome, PlacementRequest, Refusal
from coordinator.scheduler.local import LocalScheduler
from tests.scheduler.rig import Rig, demand, fresh, instance


def admitted(rig, **fields):
    placement = rig.explain(demand(fresh(3), **fields))
    return placement and {(each.instance, each.dp_rank) for each in placement.candidates}


@pytest.mark.parametrize("state", ["cordoned", "draining", "tripped", "down"])
def test_only_serving_instances_take_new_requests(state):
    rig = Rig(instance("a", state=state), instance("b"))
    assert admitted(rig) == {("b", 0)}
    assert admitted(rig, only_instance="a") == ({("a", 0)} if state in ("cordoned", "draining") else None)


def test_a_failing_rank_is_left_out_without_its_siblings():
    rig = Rig(replace(instance("a"), ranks=(Rank(0, 0, available=False), Rank(1, 1))))
    assert admitted(rig) == {("a", 1)}


def test_other_models_and_empty_fleets_are_refused():
    assert Rig(instance("a", model="other")).place(demand(fresh(1))) == Refusal("no_instance")
    assert Rig().place(PlacementRequest("m", 5)) == Refusal("no_instance")


def test_a_route_goes_to_engines_that_serve_it():
    assert admitted(Rig(instance("v"), instance("s", engine="sglang")), route="generate") == {("s", 0)}


def test_an_adapter_goes_where_it_is_loaded_or_anywhere_if_nobody_lists_it():
    rig = Rig(instance("a", adapters=("x",)), instance("b", adapters=("y",)))
    assert admitted(rig, adapter="x") == {("a", 0)}
    assert admitted(rig, adapter="z") == {("a", 0), ("b", 0)}


def test_a_long_prompt_goes_where_it_fits_and_one_that_fits_nowhere_is_left_to_the_engine():
    rig = Rig(instance("short", max_model_len=1000), instance("long", max_model_len=5000))
    assert len(rig.explain(demand(fresh(5))).candidates) == 2
    assert [each.instance for each in rig.explain(demand(fresh(20))).candidates] == ["long"]
    assert len(rig.explain(demand(fresh(60))).candidates) == 2


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        (700, 324, "short long"),
        (700, 325, "long"),
        (1024, None, "long"),
        (2000, 10**6, "long"),
        (700, 10**6, "short long"),
    ],
)
def test_the_reply_must_fit_the_context_too(prompt, output, expected):
    rig = Rig(instance("short", max_model_len=1024), instance("long", max_model_len=131072))
    placement = rig.explain(PlacementRequest("m", prompt, max_output_tokens=output))
    assert {each.instance for each in placement.candidates} == set(expected.split())


def test_a_prefill_instance_needs_room_only_for_the_prompt_and_a_decode_instance_for_all():
    decoders = instance("short", role="decode", max_model_len=1024), instance("long", role="decode")
    rig = Rig(instance("p", role="prefill", max_model_len=1024), *decoders)
    assert {rig.place(PlacementRequest("m", 700, max_output_tokens=400)).decode_rank[0] for _ in range(4)} == {"long"}


def test_a_prompt_goes_where_the_cache_can_hold_it():
    rig = Rig(instance("small", capacity_tokens=500), instance("large", capacity_tokens=5000))
    assert [each.instance for each in rig.explain(PlacementRequest("m", 700)).candidates] == ["large"]


@pytest.mark.parametrize("needs", [{"adapter": "x"}, {"max_output_tokens": 400}])
def test_a_request_is_not_sent_to_be_refused_while_the_instance_that_could_serve_it_is_down(needs):
    rig = Rig(instance("a", max_model_len=1024), instance("b", adapters=("x",), state="down"))
    assert rig.place(PlacementRequest("m", 700, **needs)) == Refusal("no_instance")


def test_a_retry_prefers_other_instances_then_siblings_then_the_same_rank():
    rig = Rig(instance("a", 2), instance("b"))
    assert admitted(rig, avoid=(("a", 0),)) == {("b", 0)}
    assert admitted(rig, avoid=(("a", 0), ("b", 0))) == {("a", 1)}
    assert len(admitted(rig, avoid=(("a", 0), ("a", 1), ("b", 0)))) == 3


def test_halves_are_paired_only_within_their_hand_off_and_group():
    rig = Rig(
        instance("p1", role="prefill", group="one"),
        instance("p2", role="prefill", group="two"),
        instance("p3", role="prefill", group="one", handoff="ascend_pull"),
        instance("d1", role="decode", group="one"),
        instance("d2", role="decode", group="two"),
    )
    placements = [rig.place(demand(fresh(3))) for _ in range(12)]
    assert {(each.rank[0], each.decode_rank[0]) for each in placements} == {("p1", "d1"), ("p2", "d2")}


@pytest.mark.parametrize("missing", ["p", "d"])
def test_mixed_instances_serve_when_a_role_is_missing(missing):
    fleet = [instance("p", role="prefill"), instance("d", role="decode"), instance("m")]
    rig = Rig(*fleet)
    assert rig.place(demand(fresh(1))).decode_rank == ("d", 0)
    rig.set_fleet(*(replace(each, state="down") if each.id == missing else each for each in fleet))
    placement = rig.place(demand(fresh(1)))
    assert (placement.rank, placement.decode_rank) == (("m", 0), None)


def test_a_request_that_cannot_be_split_goes_to_a_mixed_instance_or_else_to_decode():
    pair = instance("p", role="prefill"), instance("d", role="decode")
    assert admitted(Rig(*pair, instance("m")), handoff=False) == {("m", 0)}
    assert admitted(Rig(*pair), handoff=False) == {("d", 0)}
    assert Rig(*pair).place(demand(fresh(1), handoff=False)).decode_rank is None


def test_a_lone_prefill_instance_does_not_bring_back_the_decode_rank_that_failed():
    rig = Rig(instance("p", role="prefill"), instance("d1", role="decode"), instance("d2", role="decode"))
    retries = [rig.place(demand(fresh(1), avoid=(("p", 0), ("d1", 0)))) for _ in range(4)]
    assert {each.decode_rank for each in retries} == {("d2", 0)}


def test_a_front_end_alone_places_by_its_own_load():
    local = LocalScheduler()
    local.set_fleet([instance("a", 2), instance("gone", state="down")], 0)
    long = local.place("long", demand(fresh(100)), 0)
    shorts = [local.place(number, demand(fresh(1)), 0) for number in range(5)]
    assert long.reason == "no_conductor"
    assert {each.rank for each in shorts} == {("a", 1 - long.rank[1])}
    local.release("long", Outcome(True), 1)
    assert local.place("next", demand(fresh(1)), 1).rank == long.rank
