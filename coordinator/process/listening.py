"""Listening sockets for the hosts that the settings name."""

import contextlib
import errno
import socket
from collections.abc import Iterable

BOTH_FAMILIES = "::"
"""The host that stands for every IPv4 and IPv6 address."""


def listening_socket(host: str, port: int, *, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Without IPv6, asking for both would raise ValueError, where callers expect an OSError.
    both = host == BOTH_FAMILIES and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=backlog, dualstack_ipv6=both)


def shared_sockets(host: str, port: int) -> list[socket.socket]:
    """One for each address of `host`, bound to a port that other such sockets share. They do not listen yet."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets, failure = [], OSError(f"{host} has no address")
    for family, kind, protocol, _, address in dict.fromkeys(found):
        try:
            with contextlib.ExitStack() as unless_bound:
                bound = unless_bound.enter_context(socket.socket(family, kind, protocol))
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                if family == socket.AF_INET6:
                    bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != BOTH_FAMILIES)
                bound.bind(address)
                unless_bound.pop_all()
            sockets.append(bound)
        except OSError as error:
            # A name such as localhost may have an IPv6 address on a machine without IPv6.
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
            failure = error
    if not sockets:
        raise failure
    return sockets


def bound_to(sockets: Iterable[socket.socket], host: str, port: int) -> list[socket.socket]:
    """Those of the sockets that have this port, on one of the addresses of `host`."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except OSError:
        return []
    addresses = {address[:2] for *_, address in found}
    return [each for each in sockets if each.getsockname()[:2] in addresses]
