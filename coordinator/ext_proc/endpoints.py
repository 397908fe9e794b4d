"""A gateway knows an instance only by its `ip:port`."""

import asyncio
import ipaddress
import math
import socket
import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from coordinator.core.fleet import Instance
from engine_adapters.discovery.addresses import host_port

LOOKUP_SECONDS = 2.0
REMEMBER_SECONDS = 10.0


class Endpoints:
    """Gives each instance's endpoint, and looks up those whose URL has a host name."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str | None, float]] = {}
        """By URL: the endpoint, and until when it holds."""
        self._lookups: dict[str, asyncio.Task[None]] = {}

    def keep_only(self, instances: Iterable[Instance]) -> None:
        self._known = {each.url: self._known[each.url] for each in instances if each.url in self._known}

    def last_known(self, instance: Instance) -> str | None:
        return self._known.get(instance.url, (None, 0.0))[0]

    async def of(self, instance: Instance) -> str | None:
        """None if its name has no address. Only the first look-up is waited for; later ones run in the background."""
        url = instance.url
        if self._known.get(url, (None, -math.inf))[1] < time.monotonic() and url not in self._lookups:
            self._lookups[url] = lookup = asyncio.create_task(self._look_up(url))
            lookup.add_done_callback(lambda _: self._lookups.pop(url))
        if url not in self._known:
            await asyncio.shield(self._lookups[url])
        return self.last_known(instance)

    async def _look_up(self, url: str) -> None:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        try:
            self._known[url] = host_port(str(ipaddress.ip_address(host)), port), math.inf
        except ValueError:
            address = await _address_of(host, port)
            earlier, _ = self._known.get(url, (None, 0.0))
            self._known[url] = host_port(address, port) if address else earlier, time.monotonic() + REMEMBER_SECONDS


async def _address_of(host: str, port: int) -> str | None:
    """IPv4 is preferred, since engines listen on that alone unless told otherwise."""
    try:
        async with asyncio.timeout(LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError:
        return None
    return min((family != socket.AF_INET, str(address[0])) for family, _, _, _, address in found)[1]
