"""The one reading of an engine's or a conductor's URL."""

import re
from urllib.parse import urlsplit

from coordinator.config.errors import quoted
from coordinator.config.schema import InstanceConfig
from engine_adapters.discovery.addresses import host_port, is_host

_ROUTE = re.compile(
    r"(/v1/(models|responses|messages|chat|audio|embeddings|rerank|score|loads)(/(count_tokens|transcriptions))?"
    r"|(/v1)?(/chat)?/completions?|/v2/rerank|(/v1){2,}|/(generate|(de)?tokenize|health|health_generate|healthz"
    r"|ping|version|metrics|(get_)?(server|model)_info|docs|openapi\.json))/*$",
    re.IGNORECASE,
)


def url_fault(url: str, key_setting: str = "api_key") -> str | None:
    if "@" in url:
        return f"a URL must not hold a user name or password; use {key_setting}"
    if "?" in url or "#" in url:
        return "a URL must not have a query or a fragment"
    if "://" not in url:
        return f"{quoted(url)} has no scheme; did you mean {quoted('http://' + url)}?"
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return f"{quoted(url)} has a bad host or port; write http://HOST:PORT, with an IPv6 address in brackets"
    if parts.scheme not in ("http", "https"):
        return f"{quoted(url)} must start with http:// or https://"
    if not is_host(parts.hostname or "") or port == 0 or not re.fullmatch(r"[!-~]+", url):
        return f"{quoted(url)} is not a valid address; write http://HOST:PORT"
    return None


def engine_url_fault(url: str) -> str | None:
    """A path is allowed, for an engine behind a proxy, but not one that is an engine's own route."""
    if fault := url_fault(url):
        return fault
    if route := _ROUTE.search(urlsplit(url).path):
        return f"give the engine's base URL, not one of its routes; did you mean {quoted(url.removesuffix(route[0]))}?"
    return None


def base_url(url: str) -> str:
    """Without the `/v1` that OpenAI clients are given, and always with a port."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{host_port(parts.hostname or '', port)}{path}"


def url_host(url: str) -> str:
    return urlsplit(url).hostname or ""


def instance_id(instance: InstanceConfig) -> str:
    return instance.id or base_url(instance.url).partition("://")[2]
