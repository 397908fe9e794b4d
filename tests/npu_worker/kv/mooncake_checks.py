"""The transport checks over Mooncake. It listens on every interface, so they run only where loopback is alone."""

import subprocess
import sys

import numpy as np
from msgspec.structs import replace

from engine_adapters.npu_worker.kv import KvManager, Peer, TransferSettings
from tests.npu_worker.kv.pools import CHECKS, LAYOUT, WAIT, check_pull, pool
from tests.support.namespace import enter_confinement

SETTINGS = TransferSettings(transport="mooncake")


def lend():
    with KvManager(LAYOUT, SETTINGS) as prefill:
        ended = prefill.offer("key", pool(prefill, 7)[0], [9, 3], seconds=WAIT)
        print(prefill.address.port, flush=True)
        assert ended.result(2 * WAIT) == "pulled"


def check():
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
    enter_confinement()
    lend() if sys.argv[1:] == ["lend"] else check()
