"""Hosts and ZMQ endpoints as engines and operators write them."""

import ipaddress
import re
from typing import NamedTuple, Self

EVENTS_PORT = 5557
REPLAY_PORT = 6667
"""By convention rank r uses these ports plus r."""

MAX_RANKS = 4096

_ENDPOINT = re.compile(r"tcp://(?:\[([^\]]+)\]|(.+)):(\d{1,5})/?", re.ASCII | re.IGNORECASE)
_HOST_NAME = re.compile(r"(?=.{1,253}$)(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name. An IPv4 address in IPv6 form counts as the IPv4 one."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_address(host: str) -> bool:
    return ip_of(host) is not None


def is_host(host: str) -> bool:
    return is_address(host) or bool(_HOST_NAME.fullmatch(host) and not re.fullmatch(r"[\d.]+", host))


def is_wildcard(host: str) -> bool:
    return host == "*" or ((address := ip_of(host)) is not None and address.is_unspecified)


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or ((address := ip_of(host)) is not None and address.is_loopback)


def machine_of(host: str) -> str:
    """One spelling for each host, to tell whether two addresses are the same socket."""
    return "127.0.0.1" if host.lower() == "localhost" else str(ip_of(host) or host.lower())


def host_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Endpoint(NamedTuple):
    """The host and port of a ZMQ socket."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _ENDPOINT.fullmatch(text)
        if found is None:
            return None
        host, port = found[1] or found[2], int(found[3])
        if not (host == "*" or is_host(host)) or not 0 < port <= 65535:
            return None
        return cls(str(ip_of(host) or host), port)

    def plus(self, rank: int) -> "Endpoint":
        return Endpoint(self.host, self.port + rank)

    def __str__(self) -> str:
        return f"tcp://{host_port(self.host, self.port)}"
