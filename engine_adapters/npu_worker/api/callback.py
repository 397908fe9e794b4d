"""The first step of a layerwise push: the decode worker tells the router where the KV is to go."""

import asyncio
import logging
import re
from functools import cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import httpx

from engine_adapters.discovery.addresses import ip_of
from engine_adapters.npu_worker.api.exchange import Json
from engine_adapters.npu_worker.request import InvalidRequest

Network = IPv4Network | IPv6Network

_TIMEOUT_SECONDS = 10.0
_TRIES = 3
_HOST = re.compile(rb"[\w.:-]{1,253}")

log = logging.getLogger(__name__)


class Callback:
    """A request's callback URL, which must lead back to its sender or to a trusted network.

    Otherwise any client could make the worker post to an address of its choice.
    """

    def __init__(self, url: httpx.URL, address: str, request_id: str) -> None:
        self._url = url
        self._address = address
        self._request_id = request_id

    @classmethod
    async def checked(cls, text: object, sender: str | None, trusted: list[Network], request_id: str) -> "Callback":
        try:
            url = httpx.URL(text if isinstance(text, str) else "")
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not _HOST.fullmatch(url.raw_host) or not 0 < (url.port or 80) < 65536:
            raise InvalidRequest("kv_transfer_params.metaserver must be an http or https URL")
        origin = ip_of(sender or "")
        for address in await _resolve(url.host):
            is_sender = origin is not None and (address == origin or (address.is_loopback and origin.is_loopback))
            if is_sender or any(address in network for network in trusted):
                return cls(url, str(address), request_id)
        raise InvalidRequest(
            "kv_transfer_params.metaserver is not the address that the request came from; "
            "start the worker with --callback-network to allow others"
        )

    async def post(self, params: Json) -> bool:
        """Goes to the address that was checked, whatever the name resolves to by now, and follows no redirect."""
        problem = ""
        for _ in range(_TRIES):
            try:
                async with (
                    httpx.AsyncClient(timeout=_TIMEOUT_SECONDS, trust_env=False, verify=_tls()) as client,
                    client.stream(
                        "POST",
                        self._url.copy_with(host=self._address),
                        json={"request_id": self._request_id} | params,
                        headers={"host": self._url.netloc.decode()},
                        extensions={"sni_hostname": self._url.host},
                    ) as reply,
                ):
                    if reply.is_success:
                        return True
                    problem = f"status {reply.status_code}"
                    break
            except httpx.ReadTimeout:
                return True  # Some routers answer only when the prefill is done.
            except httpx.HTTPError as error:
                problem = type(error).__name__
        log.warning("the router at %s did not take a prefill callback (%s)", self._address, problem)
        return False


_tls = cache(httpx.create_ssl_context)


async def _resolve(host: str) -> list[IPv4Address | IPv6Address]:
    if literal := ip_of(host):
        return [literal]
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, None)
    except (OSError, UnicodeError):
        raise InvalidRequest("the host of kv_transfer_params.metaserver does not resolve") from None
    addresses = [address for *_, (text, *_) in found if (address := ip_of(str(text)))]
    return sorted(addresses, key=lambda address: address.version)
