"""Sources, states, liveness and breakers, in virtual time."""

import random

import msgspec
import pytest

from coordinator.config.schema import Config, Health, InstanceConfig
from coordinator.core.fleet import Instance
from coordinator.core.records import RankActivity
from coordinator.fleet.liveness import Liveness
from coordinator.fleet.member import Wanted
from coordinator.fleet.membership import MAX_LOST, Conflict, Membership
from engine_adapters.discovery.facts import EngineFacts

HEALTH = Health()


def config_of(*urls, **model):
    return msgspec.convert({"models": [{"instances": [{"url": f"http://{url}"} for url in urls]} | model]}, Config)


def wanted(url, model=None, **keys):
    return Wanted(InstanceConfig(url=f"http://{url}", **keys), model)


def answer(membership, name, **told):
    member = membership.members[name]
    membership.discovered(member, EngineFacts(**{"served_names": ("m",)} | told))
    member.liveness.passed()
    membership.changed()
    return member


def fleet(count, ranks=1):
    membership = Membership(config_of(*(f"e{n}:1" for n in range(count))))
    return membership, [answer(membership, name, ranks=tuple(range(ranks))) for name in membership.members]


def fail(membership, member, rank=0, times=1, now=0.0):
    for _ in range(times):
        membership.observe([RankActivity((member.id, rank), failed=1, failed_last=True)], now)


def succeed(membership, member, rank=0):
    membership.observe([RankActivity((member.id, rank), succeeded=1)], 0.0)


def out_ranks(member):
    return [rank.dp_rank for rank in member.published().ranks if not rank.available]


def test_an_engine_is_published_once_it_answers_under_the_model_that_it_serves():
    membership = Membership(config_of("a:1", "b:1", chat_template_kwargs={"x": 1}))
    assert (membership.view().instances, membership.view().models) == ({}, {})
    answer(membership, "a:1", served_names=("one",), tokenizer="/one")
    answer(membership, "b:1", served_names=("two",), tokenizer="/two")
    models = membership.view().models
    assert {name: (m.tokenizer, m.chat_template_kwargs) for name, m in models.items()} == {
        "one": ("/one", {"x": 1}),
        "two": ("/two", {"x": 1}),
    }


def test_a_nameless_engine_needs_a_name_from_the_settings():
    membership = Membership(config_of("a:1"))
    assert "--model" in answer(membership, "a:1", served_names=None).error
    membership.configure(config_of("a:1", name="given"))
    assert membership.view().instances["a:1"].model == "given"


def test_an_added_engine_joins_its_peers_under_the_name_that_clients_use():
    membership = Membership(config_of("a:1", name="alias", tokenizer="/mine"))
    answer(membership, "a:1", tokenizer="/theirs")
    membership.add("admin", wanted("b:1"))
    assert answer(membership, "b:1").model == "alias"
    assert membership.view().models["alias"].tokenizer == "/mine"


def test_a_source_changes_only_its_own_instances():
    membership, (kept, dropped) = fleet(2)
    added = membership.add("admin", wanted("x:1"))
    membership.cordon(kept, True, 0.0)
    assert membership.set_source("pods", [wanted("p:1"), wanted("x:1", id="twin")]) != []
    membership.configure(config_of("e0:1"))
    assert list(membership.members) == ["e0:1", "e1:1", "x:1", "p:1"]
    assert (kept.state, dropped.state, added.draining) == ("cordoned", "draining", False)
    membership.configure(config_of("e0:1", "e1:1"))
    assert dropped.state == "serving"
    with pytest.raises(Conflict):
        membership.add("admin", wanted("e0:1/v1"))


def test_an_id_with_a_new_url_is_a_new_engine():
    membership = Membership(Config())
    membership.set_source("pods", [wanted("a:1", id="pod")])
    answer(membership, "pod")
    membership.set_source("pods", [wanted("b:1", id="pod")])
    assert membership.members["pod"].facts is None
    membership.add("admin", wanted("a:1"))


def test_engines_on_one_host_do_not_both_get_the_conventional_ports():
    membership = Membership(config_of("localhost:1", "127.0.0.1:2", "other:1"))
    for name in membership.members:
        answer(membership, name)
    assert [bool(one.ranks[0].events) for one in membership.view().instances.values()] == [False, False, True]


def test_instances_that_come_and_go_leave_nothing_behind():
    membership = Membership(Config())
    for number in range(1000):
        member = membership.add("admin", wanted(f"e:{number + 1}", f"model-{number}"))
        membership.remove(answer(membership, member.id))
    assert membership.view() == Membership(Config()).view()
    sizes = {name: len(value) for name, value in vars(membership).items() if value and isinstance(value, dict)}
    assert sizes == {"lost": MAX_LOST}, "only the bounded list that the status page shows, and then empties"


def test_two_failed_probes_change_nothing_and_three_mean_down():
    liveness = Liveness("up")
    for now in (10, 12):
        liveness.failed("failed", now, now, HEALTH)
    liveness.passed()
    states = []
    for now in (20, 25, 30):
        liveness.failed("slow", now, now + 5, HEALTH)
        states.append(liveness.state)
    assert states == ["up", "up", "down"]


def test_slow_probes_do_not_count_while_tokens_flow():
    liveness = Liveness("up")
    for now in range(0, 100, 5):
        liveness.progressed_at = now + 1
        liveness.failed("slow", now, now + 5, HEALTH)
    assert liveness.state == "up"


def test_an_engine_that_is_shutting_down_keeps_its_streams_until_they_end():
    liveness = Liveness("up", progressed_at=10)
    for now in (10, 10.25, 10.5):
        liveness.failed("refused", now, now, HEALTH)
        assert liveness.probe_interval_seconds(HEALTH) == 0.25
    assert liveness.state == "failing"
    liveness.failed("refused", 13, 13, HEALTH)
    assert liveness.state == "down"


def test_only_failures_in_a_row_trip_an_instance():
    membership, (member, _) = fleet(2)
    fail(membership, member, times=4)
    succeed(membership, member)
    fail(membership, member, times=4)
    assert member.state == "serving"
    fail(membership, member)
    assert membership.view().instances[member.id].state == "tripped"


def test_probes_back_off_and_one_failure_after_a_probe_trips_again():
    membership, (member, _) = fleet(2)
    fail(membership, member, times=5)
    assert (member.breaker.due(4.9), member.breaker.due(5)) == ([], [None])
    member.breaker.probed(None, False, 5, HEALTH)
    assert (member.breaker.due(14.9), member.breaker.due(15)) == ([], [None])
    member.breaker.probed(None, True, 15, HEALTH)
    assert member.state == "serving"
    fail(membership, member, now=15)
    assert (member.state, member.breaker.due(34.9)) == ("tripped", [])


def test_failing_ranks_go_without_their_siblings_even_if_only_they_get_traffic():
    membership, (member, _) = fleet(2, ranks=16)
    for _ in range(20):
        fail(membership, member, 3)
        fail(membership, member, 9)
    assert (member.state, out_ranks(member)) == ("serving", [3, 9])


def test_an_instance_whose_ranks_all_fail_goes_as_a_whole():
    membership, (member, _) = fleet(2, ranks=16)
    for rank in range(9):
        fail(membership, member, rank)
    assert (member.state, out_ranks(member)) == ("tripped", [])


def test_a_tripped_instance_returns_when_it_becomes_the_last():
    membership, (tripped, other) = fleet(2)
    fail(membership, tripped, times=5)
    fail(membership, other, times=50, now=1.0)
    assert (tripped.state, other.state) == ("tripped", "serving")
    membership.cordon(other, True, 0.0)
    assert tripped.state == "serving"


@pytest.mark.parametrize("seed", range(10))
def test_request_errors_never_remove_a_roles_last_instance_or_an_instances_last_rank(seed):
    rng = random.Random(seed)
    membership = Membership(Config())
    membership.set_source("s", [wanted(f"e{n}:1", role=("prefill", "decode")[n % 2]) for n in range(5)])
    members = [answer(membership, name, ranks=tuple(range(rng.randint(1, 4)))) for name in membership.members]
    seen = set()
    for now in range(400):
        member = rng.choice(members)
        rank = rng.choice(member.published().ranks).dp_rank
        membership.observe([RankActivity((member.id, rank), 0, rng.random() < 0.1, rng.randint(0, 6))], now)
        for due in member.breaker.due(now):
            member.breaker.probed(due, rng.random() < 0.5, now, HEALTH)
            membership.changed()
        instances = membership.view().instances.values()
        assert {one.role for one in instances if one.state == "serving"} == {"prefill", "decode"}
        assert all(any(rank.available for rank in one.ranks) for one in instances)
        seen |= {one.state for one in instances}
    assert "tripped" in seen


def test_an_engine_that_comes_back_as_another_model_takes_nothing_until_that_is_accepted():
    membership = Membership(config_of("a:1", "b:1", name="chat"))
    first, second = (answer(membership, name, served_names=("llama",)) for name in ("a:1", "b:1"))
    answer(membership, "a:1", served_names=("qwen",))
    assert (first.state, second.state) == ("cordoned", "serving")
    assert 'it now serves "qwen", not "llama"' in membership.view().warnings["a:1"][-1]
    membership.configure(membership.config)
    assert first.state == "cordoned"
    assert answer(membership, "a:1", served_names=("llama",)).state == "serving"

    answer(membership, "a:1", served_names=("llama-v2",))
    membership.cordon(first, False, 0.0)
    assert first.state == answer(membership, "b:1", served_names=("llama-v2",)).state == "serving"
    assert answer(membership, "b:1", served_names=("chat",)).state == "serving"


def test_a_further_name_that_both_models_have_does_not_hide_the_change():
    membership = Membership(config_of("a:1", name="llama"))
    answer(membership, "a:1", served_names=("llama", "default"))
    assert answer(membership, "a:1", served_names=("qwen", "default")).state == "cordoned"


def test_an_engine_under_no_configured_name_moves_to_the_model_that_it_now_serves():
    membership, _ = fleet(1)
    member = answer(membership, "e0:1", served_names=("other",))
    assert (member.model, member.state) == ("other", "serving")


@pytest.mark.parametrize(
    ("told", "state"),
    [
        ({"block_size": 2**48}, "serving"),
        ({"capacity_tokens": 2**96}, "serving"),
        ({"max_model_len": 2**64}, "serving"),
        ({"bootstrap_port": 2**64}, "down"),
        ({"version": "\ud800"}, "down"),
    ],
)
def test_nothing_that_one_engine_says_keeps_the_fleet_from_being_sent(told, state):
    membership, (odd, sound) = fleet(2)
    answer(membership, odd.id, **told)
    instances = list(membership.view().instances.values())
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(instances), type=list[Instance]) == instances
    assert (odd.state, sound.state) == (state, "serving")
    assert odd.error or "is ignored" in " ".join(membership.view().warnings[odd.id])
    assert {instance.block_size for instance in instances} == {sound.published().block_size}
