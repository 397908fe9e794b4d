"""Runs a benchmark in a network namespace that has only loopback, because Dynamo listens on every address."""

import shutil
import socket
import subprocess
import sys

_UNSHARE = ("unshare", "--map-root-user", "--net")


def available() -> bool:
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


def command(module: str, *arguments: object) -> list[str]:
    """Runs a module in a new namespace. Nothing can be downloaded there."""
    if not available():
        sys.exit("this benchmark needs `ip` (iproute2), and permission for `unshare --map-root-user --net`")
    return [*_UNSHARE, "env", "HF_HUB_OFFLINE=1", sys.executable, "-m", module, *map(str, arguments)]


def require() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"run this in a network namespace of its own: {' '.join(_UNSHARE)}")


def set_up_loopback() -> None:
    """Brings it up with immediate ACKs. Dynamo would otherwise wait 40 ms for delayed ones."""
    require()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    route = "route change local 127.0.0.1 dev lo table local proto kernel scope host src 127.0.0.1 quickack 1"
    subprocess.run(["ip", *route.split()], check=True)
