"""How operators' changes and the instances' sources combine."""

import pytest

from coordinator.config.errors import ConfigError
from coordinator.config.schema import Config, InstanceConfig, ModelConfig
from coordinator.fleet.member import Wanted
from coordinator.fleet.membership import Membership
from coordinator.fleet.shares import BadShare
from engine_adapters.discovery.facts import EngineFacts


def wanted(name, share=None):
    return Wanted(InstanceConfig(url=f"http://{name}", id=name, traffic_share=share), "m")


def config_of(**shares):
    return Config(models=(ModelConfig(name="m", instances=tuple(wanted(*each).instance for each in shares.items())),))


def running(**shares):
    membership = Membership(config_of(**shares))
    for member in membership.members.values():
        member.liveness.passed()
        membership.discovered(member, EngineFacts())
    return membership, membership.members["a"]


def test_a_changed_share_survives_a_reload_and_a_restart_until_the_file_changes_it():
    membership, a = running(a=0.1)
    membership.set_share(a, None, 1.0)
    membership.configure(config_of(a=0.1))
    assert a.traffic_share is None
    for in_file, expected in ((0.1, None), (0.3, 0.3)):
        restarted, twin = running(a=in_file)
        restarted.merge_overrides(membership.overrides.entries())
        assert twin.traffic_share == expected
    for in_file in (0.2, 0.1):
        membership.configure(config_of(a=in_file))
        assert a.traffic_share == in_file


def test_shares_from_different_sources_cannot_pass_one():
    membership, a = running(a=0.5)
    assert membership.set_source("pods", [wanted("p", 0.5), wanted("q")]) == []
    assert membership.set_source("pods", [wanted("q", 0.5), wanted("p")]) == []
    (refusal,) = membership.set_source("pods", [wanted("q", 0.5), wanted("p", 0.1)])
    assert "add up to 1.1" in refusal
    with pytest.raises(BadShare, match=r"q has 0\.5"):
        membership.set_share(a, 0.6, 1.0)
    with pytest.raises(BadShare):
        membership.add("admin", wanted("x", 0.1))
    with pytest.raises(ConfigError, match=r"add up to 1\.1"):
        membership.check_config(config_of(a=0.6))
    membership.check_config(config_of(b=0.5))
    assert {name: each.traffic_share for name, each in membership.members.items()} == {"a": 0.5, "p": None, "q": 0.5}


def test_a_gradual_drain_survives_reloads_and_the_instance_can_return_after_it():
    membership, a = running(a=None)
    membership.drain_gradually(a, ends=10.0, now=1.0)
    for now, state in ((9.0, "serving"), (10.0, "draining")):
        membership.end_drains(now)
        membership.configure(config_of(a=None))
        assert (a.state, a.shown_state) == (state, "draining")
    membership.remove(a)
    membership.configure(config_of(a=None))
    assert not membership.members["a"].is_leaving


def test_uncordoning_or_adding_it_again_calls_a_drain_off_on_every_replica():
    (first, a), (second, twin) = running(a=None), running(a=None)
    for now, call_off in enumerate((lambda: first.cordon(a, False, 0.0), lambda: first.add("admin", wanted("a")))):
        first.drain_gradually(a, ends=10.0, now=float(now))
        second.merge_overrides(first.overrides.entries())
        assert twin.shown_state == "draining"
        call_off()
        second.merge_overrides(first.overrides.entries())
        assert a.shown_state == twin.shown_state == "serving"
