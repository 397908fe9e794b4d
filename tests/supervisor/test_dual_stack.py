"""A host of `::` means both families, on every port. The check runs confined, as this module's main."""

import errno
import socket

import httpx
import pytest

from coordinator.config.schema import Config, Listen
from coordinator.demo.launch import free_ports
from coordinator.supervisor.ports import PortError, claim_ports
from tests.support.namespace import enter_confinement, run_confined
from tests.support.serving import Coordinator
from tests.support.waiting import eventually


def test_the_ipv6_wildcard_takes_ipv4_clients_too():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    result = run_confined("tests.supervisor.test_dual_stack")
    assert result.returncode == 0, result.stderr[-4000:]


def test_a_machine_without_ipv6_says_that_the_wildcard_is_not_its_address(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")

    monkeypatch.setattr(socket, "socket", unsupported)
    with pytest.raises(PortError, match="not an address of this machine"):
        claim_ports(Config(listen=Listen(host="::", port=0)))


def check():
    port, conductor_port, admin_port = free_ports(), free_ports(), free_ports()
    unguarded = {"host": "::", "allow_unauthenticated": True}
    with Coordinator(
        listen={"host": "::", "port": port, "processes": 2},
        admin=unguarded | {"port": admin_port},
        conductor=unguarded | {"port": conductor_port},
    ) as coordinator:
        eventually(lambda: "started, but not ready" in coordinator.log(), 120)
        for host in ("[::1]", "127.0.0.1"):
            for place in (f"{port}/v1/models", f"{admin_port}/livez", f"{conductor_port}/health"):
                assert httpx.get(f"http://{host}:{place}", trust_env=False).status_code == 200


if __name__ == "__main__":
    enter_confinement()
    check()
