"""The transport checks over Mooncake. It listens on every interface, so they run only where loopback is alone."""

import fcntl
import socket
import struct
import subprocess
import sys

import numpy as np
from msgspec.structs import replace

from engine_adapters.npu_worker.kv import KvManager, Peer, TransferSettings
from tests.npu_worker.kv.pools import CHECKS, LAYOUT, WAIT, check_pull, pool

SETTINGS = TransferSettings(transport="mooncake")
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def bring_up_loopback():
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))


def lend():
    with KvManager(LAYOUT, SETTINGS) as prefill:
        ended = prefill.offer("key", pool(prefill, 7)[0], [9, 3], seconds=WAIT)
        print(prefill.address.port, flush=True)
        assert ended.result(2 * WAIT) == "pulled"


def check():
    bring_up_loopback()
    with KvManager(LAYOUT, SETTINGS) as prefill, KvManager(LAYOUT, SETTINGS) as decode:
        for each in CHECKS:
            each(prefill, decode)
        with subprocess.Popen([sys.executable, "-m", __spec__.name, "lend"], stdout=subprocess.PIPE) as other:
            target, got = pool(decode)
            decode.pull(Peer("127.0.0.1", int(other.stdout.readline())), "key", target, [0, 1]).wait()
            assert np.array_equal(got[:, :, :2], pool(prefill, 7)[1][:, :, [9, 3]])
        assert other.returncode == 0
    # 6,000 scattered pieces are more than Mooncake takes in one call.
    layout = replace(LAYOUT, block_size=16)
    with KvManager(layout, SETTINGS) as prefill, KvManager(layout, SETTINGS) as decode:
        check_pull(prefill, decode, blocks=2000)
    print("moved")


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace of its own: unshare -rn")
    lend() if sys.argv[1:] == ["lend"] else check()
