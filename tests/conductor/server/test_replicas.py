import shutil
from pathlib import Path

from coordinator.conductor.server.replicas import SETTLE_SECONDS, Replicas
from coordinator.conductor.snapshot.overrides_file import OverridesFile
from coordinator.config.schema import KvAffinity, Scheduling
from coordinator.core.overrides import CORDON, TRAFFIC_SHARE, Override, Overrides
from coordinator.ipc.conductor import SetFleet, SettingConflict
from tests.scheduler.rig import instance


def say(replicas, name, *instances, now=0.0, overrides=(), **scheduling):
    replicas.hear(name, SetFleet(list(instances), Scheduling(**scheduling), name, list(overrides)), now)


def test_settings_stay_in_force_until_no_replica_asks_for_them():
    replicas = Replicas()
    say(replicas, "a", policy="load_balance")
    say(replicas, "b", policy="load_balance")
    say(replicas, "a", policy="round_robin", kv_affinity=KvAffinity(w_cpu=0.5))
    assert replicas.scheduling.policy == "load_balance"
    assert replicas.agreement(0).conflicts == [
        SettingConflict("scheduler.policy", {"a": "round_robin", "b": "load_balance"}, "load_balance"),
        SettingConflict("scheduler.kv_affinity.w_cpu", {"a": "0.5", "b": "1.0"}, "1.0"),
    ]
    replicas.depart("b", 0)
    assert (replicas.scheduling.policy, replicas.agreement(0).conflicts) == ("round_robin", [])


def test_a_difference_between_instances_counts_once_it_has_lasted_and_only_within_a_model():
    replicas = Replicas()
    say(replicas, "a", instance("x", traffic_share=0.1), instance("y"), instance("z", model="other"))
    say(replicas, "b", instance("x", state="tripped"))
    assert replicas.agreement(SETTLE_SECONDS / 2).conflicts == []
    assert replicas.agreement(SETTLE_SECONDS).conflicts == [
        SettingConflict("instances[x].traffic_share", {"a": "0.1", "b": "null"}),
        SettingConflict("instances[y]", {"a": "listed", "b": "not listed"}),
    ]


def test_a_cordon_outlasts_its_replica_and_binds_an_old_one_but_ends_with_its_instance():
    replicas, fleet = Replicas(), [instance("x")]
    say(replicas, "a", *fleet, overrides=[Override(CORDON, "x", True, 1.0)])
    replicas.depart("a", 0)
    replicas.hear("old", SetFleet(fleet, Scheduling()), 0)
    say(replicas, "b", *fleet)
    assert replicas.listeners() == ["b"]
    say(replicas, "b")
    assert replicas.with_cordons(fleet)[0].state == "cordoned"
    replicas.hear("old", SetFleet([], Scheduling()), 0)
    assert replicas.with_cordons(fleet)[0].state == "serving"


def test_a_file_of_format_1_opens_and_a_damaged_one_is_named(tmp_path, caplog):
    shutil.copy(Path(__file__).parents[1] / "snapshot/format-1.snapshot.overrides", tmp_path / "index.overrides")
    overrides = Overrides()
    overrides.merge(OverridesFile(tmp_path / "index").read())
    assert overrides.get(CORDON, "a:1", bool)
    assert overrides.get(TRAFFIC_SHARE, "b:1", tuple[float, None]) == (0.25, None)
    OverridesFile(tmp_path / "copy").write(overrides.entries())
    assert OverridesFile(tmp_path / "copy").read() == overrides.entries()
    (tmp_path / "index.overrides").write_text('{"version": 1, "overr')
    assert OverridesFile(tmp_path / "index").read() == []
    assert "index.overrides" in caplog.text
