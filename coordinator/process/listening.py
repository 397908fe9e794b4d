"""Listening sockets for the hosts that the settings name."""

import socket

BOTH_FAMILIES = "::"
"""The host that stands for every IPv4 and IPv6 address."""


def listening_socket(host: str, port: int, *, backlog: int | None = None, reuse_port: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Without IPv6, asking for both would raise ValueError, where callers expect an OSError.
    both = host == BOTH_FAMILIES and socket.has_dualstack_ipv6()
    return socket.create_server(
        (host, port), family=family, backlog=backlog, reuse_port=reuse_port, dualstack_ipv6=both
    )
