"""For checks that listen on every interface: they run in a network namespace where loopback is the only one."""

import fcntl
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def run_confined(module):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("this listens on all interfaces, and `unshare -rn` cannot confine it here")
    command = ["unshare", "-rn", sys.executable, "-m", module]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)


def enter_confinement():
    """The module's first step."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace of its own: unshare -rn")
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
