import random
import select
import socket
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator.demo.launch import free_ports
from engine_adapters.npu_worker.kv import Mismatch, Peer, SettingsError, TransferError, TransferSettings
from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.frames import Confirmed
from tests.npu_worker.kv.pools import CHECKS, LAYOUT, WAIT, check_pull, pool
from tests.support.waiting import PATIENCE_SECONDS, eventually


@pytest.mark.parametrize("check", CHECKS)
def test_blocks_move_over_tcp(manager, check):
    check(manager(role="prefill"), manager(role="decode"))


def test_a_pull_larger_than_the_socket_buffers_arrives_whole(manager):
    layout = replace(LAYOUT, block_size=16, head_dim=33)
    check_pull(manager(layout), manager(layout), blocks=1200)


def test_a_prefix_is_shared_until_it_is_removed(manager):
    owner = manager()
    source, sent = pool(owner, 1)
    ended = owner.share("system-prompt", source, [4, 5])
    owner.deallocate(source)
    for reader in (manager(), manager()):
        target, got = pool(reader)
        reader.pull(owner.address, "system-prompt", target, [0, 1]).wait()
        assert np.array_equal(got[:, :, :2], sent[:, :, 4:6])
    assert owner.usage() == (1, 1, 0)
    assert owner.remove_key("system-prompt") and not owner.remove_key("system-prompt")
    assert ended.result(WAIT) == "removed" and owner.usage() == (0, 0, 0)


def test_an_unclaimed_key_expires(manager):
    owner = manager()
    cache, _ = pool(owner)
    endings = [owner.offer("a", cache, [0], 0.05), owner.expect("b", cache, [1], 0.05)]
    assert [ending.result(WAIT) for ending in endings] == ["expired", "expired"]


def test_a_peer_reaches_only_what_was_lent_and_only_in_that_direction(manager):
    owner, peer = manager(), manager()
    (cache, values), (theirs, got) = pool(owner, 1), pool(peer)
    before = values.copy()
    owner.offer("read", cache, [0, 1])
    owner.expect("write", cache, [2])
    attempts = [
        (peer.pull(owner.address, "other", theirs, [0]), "unknown"),
        (peer.pull(owner.address, "read", theirs, [0, 1], first=1), "has 2 blocks"),
        (peer.pull(owner.address, "read", theirs, [0], remote_layers=range(1, 4)), "has layers 0..2"),
        (peer.pull(owner.address, "write", theirs, [0]), "may not be read"),
        (peer.push(owner.address, "read", theirs, [0]), "may not be written"),
        (peer.push(owner.address, "write", theirs, [0, 1]), "has 1 blocks"),
    ]
    for transfer, message in attempts:
        with pytest.raises(TransferError, match=message):
            transfer.wait()
    assert np.array_equal(values, before) and not got.any()
    assert owner.usage() == (1, 2, 0)


@pytest.mark.parametrize("change", [{"model": "other"}, {"dtype": "float16"}, {"block_size": 8}, {"head_dim": 4}])
def test_a_different_layout_is_refused_by_name(manager, change):
    with pytest.raises(Mismatch, match=next(iter(change)).replace("_", " ")):
        manager(replace(LAYOUT, **change)).link(manager().address)


def test_a_different_layer_count_is_refused(manager):
    owner, peer = manager(), manager()
    owner.offer("key", pool(owner, layers=4)[0], [0])
    with pytest.raises(Mismatch, match="4 layers, not 3"):
        peer.pull(owner.address, "key", pool(peer)[0], [0]).wait()


def test_an_aborted_push_fails_the_expectation_at_once(manager):
    prefill, decode = manager(), manager()
    (source, _), (target, got) = pool(prefill, 1), pool(decode)
    for key, layers_sent in (("early", 0), ("late", 1)):
        ended = decode.expect(key, target, [0], seconds=600)
        push = prefill.push(decode.address, key, source, [0], timeout_seconds=600)
        if layers_sent:
            push.layer_ready(0)
            eventually(got.any)
        push.abort()
        assert ended.result(WAIT) == "failed"
        assert "aborted" in str(push.done.exception(WAIT))


def test_nothing_lands_after_a_key_is_removed(manager):
    prefill, decode = manager(), manager()
    (source, _), (target, got) = pool(prefill, 1), pool(decode)
    ended = decode.expect("key", target, [0])
    push = prefill.push(decode.address, "key", source, [0], timeout_seconds=600)
    push.layer_ready(0)
    eventually(got.any)
    decode.remove_key("key")
    assert ended.result(WAIT) == "removed"
    push.layer_ready(2)
    assert isinstance(push.done.exception(WAIT), TransferError) and not got[1:].any()


def test_one_push_for_each_chunk_fills_a_key(manager):
    prefill, decode = manager(), manager()
    (source, sent), (target, got) = pool(prefill, 1), pool(decode)
    ended = decode.expect("key", target, [0, 1, 2])
    for first, blocks in ((2, [9]), (0, [3, 4])):
        assert not ended.done()
        push = prefill.push(decode.address, "key", source, blocks, first=first)
        push.layer_ready(2)
        push.wait()
    assert ended.result(WAIT) == "filled" and np.array_equal(got[:, :, :3], sent[:, :, [3, 4, 9]])


def test_every_wait_ends(manager):
    ours, theirs = manager(), manager()
    cache, _ = pool(ours)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        frozen = Peer(*silent.getsockname())
        with pytest.raises(TransferError, match="timed out"):
            ours.pull(frozen, "key", cache, [0], timeout_seconds=0.1).wait()
        pull = ours.pull(frozen, "key", cache, [0], timeout_seconds=600)
        ours.unlink(frozen, WAIT)
        assert "aborted" in str(pull.done.exception(0))
    theirs.expect("key", pool(theirs)[0], [0])
    with pytest.raises(TransferError, match="timed out"):
        ours.push(theirs.address, "key", cache, [0], timeout_seconds=0.2).wait()
    assert ours.usage() == (1, 0, 0)


def test_a_peer_that_restarted_is_dialled_again(manager):
    settings = TransferSettings(port=free_ports())
    prefill, decode = manager(settings=settings), manager()
    decode.link(prefill.address)
    prefill.close()
    check_pull(manager(settings=settings), decode)


def test_roles_can_be_swapped_while_running(manager):
    one, other = manager(role="prefill"), manager(role="decode")
    check_pull(one, other)
    with pytest.raises(TransferError, match="a decode worker cannot offer"):
        check_pull(other, one)
    one.switch_role("decode")
    other.switch_role("prefill")
    check_pull(other, one)


def test_racing_transfers_aborts_and_removals_leak_nothing_and_never_report_wrong_blocks(manager):
    rng = random.Random(5)
    prefill, decode = manager(), manager()
    (source, sent), (target, got) = pool(prefill, 1, blocks=150), pool(decode, blocks=150)
    jobs = []
    for block in range(150):
        key, pulled = str(block), rng.random() < 0.5
        if pulled:
            owner, ended = prefill, prefill.offer(key, source, [block], seconds=PATIENCE_SECONDS)
            transfer = decode.pull(prefill.address, key, target, [block])
        else:
            owner, ended = decode, decode.expect(key, target, [block], seconds=PATIENCE_SECONDS)
            transfer = prefill.push(decode.address, key, source, [block])
            transfer.layer_ready(2)
        jobs.append((block, pulled, owner, ended, transfer))
        victim, _, owner, _, transfer = rng.choice(jobs[-3:])
        if rng.random() < 0.2:
            transfer.abort()
        elif rng.random() < 0.2:
            owner.remove_key(str(victim))
    prefill.deallocate(source)
    decode.deallocate(target)
    arrived = [
        block
        for block, pulled, _, ended, transfer in jobs
        if (transfer.done.exception(WAIT) is None if pulled else ended.result(WAIT) == "filled")
    ]
    assert 30 < len(arrived) < 150 and np.array_equal(got[:, :, arrived], sent[:, :, arrived])
    eventually(lambda: prefill.usage() == decode.usage() == (0, 0, 0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"transport": "nixl"}', "nixl"),
        ('{"prot": 1}', "prot"),
        ("[", "--kv-transfer-config"),
        ('{"host": "0.0.0.0"}', "advertise_host"),
        ('{"llm_datadist": {"rdma_traffic_class": 130}}', "multiple of 4"),
    ],
)
def test_bad_settings_name_their_cause(text, message):
    with pytest.raises(SettingsError, match=message):
        TransferSettings.parse(text)


def test_settings_made_in_python_are_checked_too(manager):
    with pytest.raises(SettingsError, match="nixl"):
        manager(settings=TransferSettings(transport="nixl"))


def test_a_port_in_use_is_one_line(manager):
    with pytest.raises(SettingsError, match="cannot listen"):
        manager(settings=TransferSettings(port=manager().address.port))


def test_the_package_imports_without_torch():
    code = "import sys, engine_adapters.npu_worker.kv; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_pull_succeeds_if_its_lender_closes_as_soon_as_the_lease_has_ended(manager, monkeypatch):
    send = Connection.send

    def confirm_once_closing(connection, message):
        if isinstance(message, Confirmed):
            assert select.select([connection._socket], [], [], WAIT)[0], "closing makes the socket readable"
        send(connection, message)

    monkeypatch.setattr(Connection, "send", confirm_once_closing)
    prefill, decode = manager(), manager()
    (source, sent), (target, got) = pool(prefill, 1), pool(decode)
    ended = prefill.offer("key", source, [5], seconds=WAIT)
    pull = decode.pull(prefill.address, "key", target, [0])
    assert ended.result(WAIT) == "pulled"
    prefill.close()
    pull.wait()
    assert np.array_equal(got[:, :, 0], sent[:, :, 5])
