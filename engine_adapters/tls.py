"""TLS contexts. Each function raises OSError for a file that is missing or holds the wrong thing."""

import ssl
from functools import lru_cache
from pathlib import Path


def client_context(ca_file: str | None) -> ssl.SSLContext:
    """Loading certificates holds up the event loop, so the context is shared until its file is replaced."""
    return _client_context(ca_file, Path(ca_file).stat().st_mtime_ns if ca_file else 0)


@lru_cache(maxsize=64)
def _client_context(ca_file: str | None, modified_ns: int) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


def server_context(cert_file: str, key_file: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_pair(context, cert_file, key_file)
    return context


def renew_certificate(live: ssl.SSLContext, cert_file: str, key_file: str) -> None:
    server_context(cert_file, key_file)  # A half-written pair must not reach the live context.
    _load_pair(live, cert_file, key_file)


def _load_pair(context: ssl.SSLContext, cert_file: str, key_file: str) -> None:
    # With no password given, OpenSSL would wait for one at the terminal.
    context.load_cert_chain(cert_file, key_file, password="")
