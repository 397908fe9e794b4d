import contextlib
import io
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from engine_adapters.npu_worker.kv import Peer, SettingsError, TransferError, TransferSettings, frames
from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.handshake import Identity
from tests.npu_worker.kv.pools import LAYOUT, WAIT, check_pull, pool
from tests.support.waiting import eventually

SAMPLES = [
    frames.Challenge(1, bytes(32)),
    frames.Hello(bytes(32), bytes(32), LAYOUT, "tcp"),
    frames.TransferRequest("key", False, 0, 2, None, 3, 1.0),
    frames.TransferRequest("key", True, 1, 1, 1, 2, 1.0),
    frames.MooncakeLocation("host:1", [1 << 40], [1, 2]),
    frames.TransferRefused("no"),
]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        data[start : start + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


@contextlib.contextmanager
def dialled(address):
    with socket.create_connection(address) as sock:
        connection = Connection(sock)
        connection.allow(WAIT)
        yield sock, connection


@pytest.mark.parametrize("step", range(1, 8))
def test_blocks_are_whole_however_the_kernel_splits_them(step):
    pieces, stream = [bytearray(size) for size in (3, 0, 1, 5, 2)], io.BytesIO(b"hello world")

    def some(buffers, *_):
        data = io.BytesIO(stream.read(step))
        return (sum(data.readinto(buffer) for buffer in buffers),)

    connection = Connection(Mock(recvmsg_into=some))
    connection.allow(WAIT)
    connection.read_into(map(memoryview, pieces))
    assert pieces == [b"hel", b"", b"l", b"o wor", b"ld"]


def test_a_damaged_frame_is_a_frame_or_a_transfer_error():
    rng, refused = random.Random(0), 0
    for _ in range(20_000):
        try:
            assert isinstance(frames.decode(mutated(rng, frames.encode(rng.choice(SAMPLES))[4:])), frames.TransferFrame)
        except TransferError:
            refused += 1
    assert refused > 10_000
    with pytest.raises(TransferError):
        frames.decode(b"\x92\xa8Accepted" + b"\x91" * 1_000_000)


def test_damaged_requests_change_nothing_and_leave_the_manager_serving(manager, caplog):
    owner, rng = manager(), random.Random(1)
    cache, values = pool(owner, 1)
    before = values.copy()
    owner.share("key", cache, [0, 1])
    for attempt in range(300):
        with dialled(owner.address) as (sock, connection), contextlib.suppress(OSError):
            if attempt % 3:
                Identity(LAYOUT, "tcp", "s3cret").greet(connection)
            sock.sendall(mutated(rng, frames.encode(rng.choice(SAMPLES))) + rng.randbytes(rng.choice([0, 2000])))
            sock.shutdown(socket.SHUT_WR)
            while sock.recv(1 << 16):
                pass
    eventually(lambda: owner.usage() == (1, 1, 0))
    assert np.array_equal(values, before)
    assert not [record for record in caplog.records if record.exc_info]
    check_pull(owner, manager())


@pytest.mark.parametrize("secret", ["wrong", ""])
def test_a_wrong_secret_is_refused_and_the_variable_named(manager, secret):
    with pytest.raises(TransferError, match="NPU_WORKER_TRANSFER_KEY"):
        manager(secret=secret).link(manager().address)


def test_a_request_before_the_handshake_gets_no_blocks(manager):
    owner = manager()
    owner.offer("key", pool(owner, 1)[0], [0, 1])
    with dialled(owner.address) as (_, connection):
        connection.receive(frames.Challenge)
        connection.send(SAMPLES[2])
        with pytest.raises(ConnectionError):
            connection.read(1)


def test_a_listener_that_lacks_the_secret_is_not_trusted(manager):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        link = threads.submit(manager().link, Peer(*listener.getsockname()))
        with listener.accept()[0] as sock:
            connection = Connection(sock)
            connection.allow(WAIT)
            connection.send(frames.Challenge(frames.VERSION, bytes(32)))
            connection.send(frames.Welcome(connection.receive(frames.Hello).proof, LAYOUT, "tcp"))
            assert "NPU_WORKER_TRANSFER_KEY" in str(link.exception(WAIT))


def test_without_a_secret_only_loopback_is_used(manager, monkeypatch):
    ours = manager(secret="")
    check_pull(manager(secret=""), ours)
    sockets = Mock(side_effect=AssertionError("a socket was opened"))
    monkeypatch.setattr(socket, "create_connection", sockets)
    monkeypatch.setattr(socket, "create_server", sockets)
    with pytest.raises(TransferError, match="set NPU_WORKER_TRANSFER_KEY"):
        ours.link(Peer("prefill.invalid", 1))
    with pytest.raises(SettingsError, match="set NPU_WORKER_TRANSFER_KEY"):
        manager(settings=TransferSettings(host="prefill.invalid"), secret="")


def test_frames_keep_the_tags_that_older_workers_send():
    assert frames.decode(b"\x92\xa7Refused\xa2no") == frames.TransferRefused("no")
    assert frames.encode(frames.TransferRequest("key", False, 0, 2, None, 3, 1.0))[5:].startswith(b"\xa7Request")
