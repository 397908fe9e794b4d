import sys

import pytest

from engine_adapters.npu_worker.kv import Mismatch, SettingsError, TransferError, TransferSettings
from engine_adapters.npu_worker.kv.datadist_options import datadist_plan
from tests.npu_worker.kv import fake_datadist
from tests.npu_worker.kv.pools import CHECKS, check_empty_pull, check_pull, check_push, pool
from tests.support.waiting import eventually

SETTINGS = TransferSettings(transport="llm_datadist")


@pytest.fixture
def network():
    return {}


@pytest.fixture
def node(manager, network, monkeypatch):
    def start(role, rank):
        monkeypatch.setitem(sys.modules, "llm_datadist", fake_datadist.module(network))
        return manager(settings=SETTINGS, role=role, rank=rank)

    return start


def test_blocks_move_and_memory_registered_after_linking_is_seen(node):
    prefill, decode = node("prefill", 0), node("decode", 1)
    for check in CHECKS:
        check(prefill, decode)
    target, got = pool(decode)
    for seed in (1, 2):
        source, sent = pool(prefill, seed)
        prefill.offer("key", source, [0])
        decode.pull(prefill.address, "key", target, [0]).wait()
        assert (got[:, :, 0] == sent[:, :, 0]).all()


def test_a_cache_is_unregistered_although_it_has_been_linked(node, network):
    prefill, decode = node("prefill", 0), node("decode", 1)
    (source, _), (target, _) = pool(prefill, 1), pool(decode)
    prefill.offer("key", source, [0])
    decode.pull(prefill.address, "key", target, [0]).wait()
    decode.deallocate(target)
    eventually(lambda: not network["127.0.0.1:26001"].caches)


def test_roles_switch_and_links_follow(node, network):
    one, other = node("prefill", 0), node("decode", 1)
    check_pull(one, other)
    assert network["127.0.0.1:26001"].links
    other.unlink(one.address)
    assert not network["127.0.0.1:26001"].links
    one.switch_role("decode")
    other.switch_role("prefill")
    assert [engine.role.name for engine in network.values()] == ["DECODER", "PROMPT"]
    check_push(other, one)


def test_failures_carry_their_status_and_the_next_pull_links_afresh(node, network):
    prefill, decode = node("prefill", 0), node("decode", 1)
    (source, _), (target, got) = pool(prefill, 1), pool(decode)
    prefill.share("key", source, [0])
    listener = network.pop("127.0.0.1:26000")
    with pytest.raises(TransferError, match="LLM_LINK_FAILED"):
        decode.pull(prefill.address, "key", target, [0]).wait()
    network["127.0.0.1:26000"] = listener
    network["127.0.0.1:26001"].fail_next_pull = True
    with pytest.raises(TransferError, match="LLM_SUSPECT_REMOTE_ERROR"):
        decode.pull(prefill.address, "key", target, [0]).wait()
    decode.pull(prefill.address, "key", target, [0]).wait()
    assert got.any()
    prefill.close()
    restarted = node("prefill", 0)
    check_empty_pull(restarted, decode)
    check_pull(restarted, decode)


def test_one_engine_a_process_and_one_transport_a_pair(node, manager):
    prefill = node("prefill", 0)
    with pytest.raises(SettingsError, match="one rank a process"):
        manager(settings=SETTINGS, rank=1)
    with pytest.raises(Mismatch, match="transport"):
        manager().link(prefill.address)


def test_options_are_generated_from_our_settings():
    settings = TransferSettings.parse(
        '{"llm_datadist": {"cluster_id": 40, "device_id": 4, "mem_utilization": 1, "rdma_traffic_class": 132,'
        ' "link_retry_count": 80, "options": {"llm.RdmaServiceLevel": "4", "llm.EnableCacheManager": "0"}}}'
    )
    plan = datadist_plan("1.2.3.4", settings.llm_datadist, "prefill", rank=2)
    assert (plan.role, plan.cluster_id) == ("PROMPT", 42)
    assert plan.options == {
        "ge.exec.deviceId": "6",
        "ge.session_device_id": "6",
        "llm.listenIpInfo": "1.2.3.4:26002",
        "llm.SyncKvCacheWaitTime": "30000",
        "llm.MemoryUtilization": "1.0",
        "llm.EnableSwitchRole": "1",
        "llm.EnableCacheManager": "1",
        "llm.EnableRemoteCacheAccessible": "1",
        "llm.LocalCommRes": "",
        "llm.RdmaTrafficClass": "132",
        "llm.RdmaServiceLevel": "4",
        "llm.LinkRetryCount": "80",
    }
    with pytest.raises(SettingsError, match="IPv4"):
        datadist_plan("localhost", settings.llm_datadist, "prefill", rank=0)


def test_a_missing_library_says_what_to_install(manager, monkeypatch):
    monkeypatch.setitem(sys.modules, "llm_datadist", None)
    with pytest.raises(SettingsError, match="install CANN"):
        manager(settings=SETTINGS)
