"""Canaries and gradual drains, on the real index."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from coordinator.core.content import Content
from coordinator.core.placement import Refusal
from tests.scheduler.rig import BLOCK, Rig, demand, fresh, instance


def quick(placement, new_tokens):
    return 0.001


class Conversation:
    """Each reply is cached too, but the next turn renders it otherwise, as a template that drops reasoning does."""

    def __init__(self, rig, system, own_blocks=4):
        self.rig, self.blocks = rig, system + fresh(own_blocks)

    def turn(self):
        self.blocks = self.blocks + fresh(1)
        self.last = self.rig.serve(self.blocks, quick)
        self.rig.store(self.last.rank, self.blocks + fresh(1))
        return self.last.rank[0]


def begun_on(rig, rank, system, count, sizes=(20,), seed=0):
    draw = random.Random(seed)
    conversations = [Conversation(rig, system, draw.choice(sizes)) for _ in range(count)]
    for each in conversations:
        rig.store(rank, each.blocks)
    return conversations


@pytest.mark.parametrize("policy", ["predicted_latency", "round_robin"])
@pytest.mark.parametrize("system_blocks", [0, 200])
def test_a_canary_gets_its_share_of_new_conversations_and_each_stays_where_it_began(policy, system_blocks):
    stable, system = [instance("a", 2), instance("b")], fresh(system_blocks)
    rig = Rig(*stable, policy=policy)
    earlier = begun_on(rig, ("a", 0), system, 10)
    rig.set_fleet(*stable, instance("canary", 2, traffic_share=0.2), instance("other", traffic_share=0.1))
    later = [Conversation(rig, system) for _ in range(100)]
    side = {"a": "stable", "b": "stable", "canary": "canary", "other": "other"}
    began = [side[each.turn()] for each in later]
    assert Counter(began) == pytest.approx({"stable": 70, "canary": 20, "other": 10}, abs=2)
    for _ in range(3):
        assert [side[each.turn()] for each in later] == began
        assert {side[each.turn()] for each in earlier} == {"stable"}


def test_a_burst_on_a_system_prompt_that_one_conversation_has_is_shared_out():
    rig, system = Rig(instance("a"), instance("canary", traffic_share=0.5)), fresh(100)
    begun_on(rig, ("a", 0), system, 1)
    placed = Counter(rig.place(demand(system + fresh(2))).rank[0] for _ in range(40))
    assert 17 <= placed["canary"] <= 21


def test_a_turn_that_comes_before_the_events_of_the_last_one_stays():
    rig, system = Rig(instance("a"), instance("canary", traffic_share=0.5)), fresh(100)
    prompts = [system + fresh(2) for _ in range(10)]
    began = [rig.place(demand(blocks)).rank for blocks in prompts]
    assert [rig.place(demand(blocks + fresh(2))).rank for blocks in prompts[::-1]] == began[::-1]
    assert Counter(began) == {("a", 0): 5, ("canary", 0): 5}


def test_a_share_of_zero_keeps_its_conversations_and_serves_others_only_when_nothing_else_can():
    rig, system = Rig(instance("a"), canary := instance("canary", traffic_share=0.0)), fresh(50)
    assert {each.turn() for each in begun_on(rig, ("canary", 0), system, 5)} == {"canary"}
    assert {Conversation(rig, system).turn() for _ in range(10)} == {"a"}
    assert rig.place(demand(fresh(3), avoid=(("a", 0),))).rank[0] == "canary"
    rig.set_fleet(instance("a", state="down"), canary)
    assert Conversation(rig, system).turn() == "canary"


def test_a_small_canary_is_not_refused_for_the_queue_of_the_whole_fleet():
    rig = Rig(stable := instance("a", 16), max_queue_seconds=10).learn()
    rig.set_fleet(stable, instance("canary", traffic_share=1 / 17))
    answers = [rig.place(demand(fresh(100))) for _ in range(17 * 3)]
    assert answers.count(None) >= 17
    assert not [each for each in answers if isinstance(each, Refusal)]
    assert rig.scheduler.deferred("m", rig.now) == (0, 0)


def test_explaining_takes_no_turn():
    rig = Rig(instance("a"), instance("canary", traffic_share=0.3))
    for _ in range(20):
        blocks = fresh(3)
        assert {rig.explain(demand(blocks)).rank for _ in range(3)} == {rig.serve(blocks, quick).rank}


def test_a_chat_too_short_for_a_block_stays_where_it_began():
    rig = Rig(instance("a"), instance("canary", traffic_share=0.5))

    def turn(opening, follow_up):
        content = Content(opening.to_bytes(8), (40).to_bytes(4, "little"), opening=opening, follow_up=follow_up)
        return rig.serve([], quick, content=content).rank[0]

    began = [turn(opening, False) for opening in range(1, 11)]
    assert set(began) == {"a", "canary"}
    assert [turn(opening, True) for opening in range(1, 11)] == began


def test_decode_instances_take_a_share_of_requests_and_none_while_they_drain():
    fleet = [instance("p", role="prefill"), instance("d", role="decode")]
    fleet += [instance("canary", role="decode", traffic_share=0.25), instance("old", role="decode", drain_ends=9000.0)]
    rig = Rig(*fleet, skip_prefill=False)
    used = Counter(rig.serve(fresh(3), quick).decode_rank[0] for _ in range(40))
    assert used == pytest.approx({"d": 30, "canary": 10}, abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_a_drain_moves_conversations_evenly_and_takes_no_new_ones(seed):
    old, new, system = instance("old", 2), instance("new", 2), fresh(30)
    rig, draw = Rig(old, new), random.Random(seed)
    conversations = begun_on(rig, ("old", 0), system, 40, (20, 60, 150), seed)
    conversations += begun_on(rig, ("new", 0), system, 40, (20, 60, 150), seed)
    rig.set_fleet(replace(old, drain_ends=rig.now + 100), new)
    on_old = []
    for _ in range(10):
        rig.now += 10
        draw.shuffle(conversations)
        could_hit = sum(len(each.blocks) for each in conversations) * BLOCK
        on_old.append([each.turn() for each in conversations].count("old"))
        assert sum(each.last.cached_tokens for each in conversations) > 0.93 * could_hit
        assert {Conversation(rig, system).turn() for _ in range(3)} == {"new"}
    assert on_old[-1] == 0
    assert on_old == sorted(on_old, reverse=True)


def test_how_often_a_conversation_takes_a_turn_does_not_change_when_it_moves():
    old, new, system = instance("old"), instance("new"), fresh(30)
    rig = Rig(old, new)
    busy, calm = (begun_on(rig, ("old", 0), system, 30, (200,)) for _ in range(2))
    rig.set_fleet(replace(old, drain_ends=rig.now + 100), new)
    for _ in range(25):
        rig.now += 2
        busy_on = [each.turn() for each in busy]
    assert busy_on.count("old") == pytest.approx(15, abs=3)
    assert [each.turn() for each in calm].count("old") == pytest.approx(15, abs=3)


def test_a_draining_instance_serves_its_stored_responses_and_everything_if_it_is_the_last():
    old = instance("old", drain_ends=1010.0)
    rig, system = Rig(old, instance("new")), fresh(30)
    rig.now += 9.9
    assert rig.serve([], quick, only_instance="old").rank[0] == "old"
    rig.set_fleet(old)
    assert Conversation(rig, system).turn() == "old"
