"""The kv-conductor command."""

import argparse
import asyncio
import contextlib
import ipaddress
import math
import os
import socket
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

import uvloop

from coordinator.conductor.motor.wire import MotorOptions
from coordinator.config.schema import LOOPBACK, Logging, Tls
from coordinator.ipc.dial import DEFAULT_PORT, KEY_VARIABLE
from coordinator.process.logs import configure_logging
from engine_adapters.log_levels import LOG_LEVELS, log_level
from engine_adapters.tls import server_context


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kv-conductor",
        description="Follows the engines' KV-cache events and places requests. It also serves MindIE-Motor's API.",
        epilog=f"If {KEY_VARIABLE} is set, every link and every HTTP route except /health needs that key.",
    )
    add = parser.add_argument
    add("--host", default=LOOPBACK, help="address to listen on; :: is all of IPv4 and IPv6 (default: %(default)s)")
    add("--port", type=int, default=DEFAULT_PORT, help="for HTTP and for front ends (default: %(default)s)")
    add("--snapshot-file", type=Path, metavar="FILE", help="keep the index here across restarts")
    add("--allow-unauthenticated", action="store_true", help="listen beyond loopback without a key")
    add("--tls-cert-file", metavar="FILE", help="serve TLS with this PEM certificate chain")
    add("--tls-key-file", metavar="FILE", help="the certificate's private key")
    add("--log-level", type=log_level, choices=LOG_LEVELS, default="info")
    add("--log-format", type=str.lower, choices=("text", "json"), default="text")
    add("--parent-fd", type=int, metavar="N", help="exit when this inherited pipe closes")
    add = parser.add_argument_group("MindIE-Motor's flags, for the workers that it registers").add_argument
    defaults = MotorOptions()
    add(
        "--identity-mode",
        type=str.lower,
        choices=("legacy", "v1"),
        default=defaults.identity_mode,
        help="v1 tells adapters and salts apart",
    )
    for flag, seconds, purpose in (
        ("--offload-ttl-secs", defaults.offload_ttl_seconds, "an engine's offload waits this long for its pool"),
        ("--pending-ttl-secs", defaults.pending_ttl_seconds, "a pool's block waits this long for its engine"),
        ("--content-ttl-secs", defaults.content_ttl_seconds, "a block may take this long to change tier"),
        ("--maintenance-interval-secs", defaults.maintenance_interval_seconds, "how often those waits are ended"),
    ):
        add(flag, type=_seconds, default=seconds, metavar="S", help=f"{purpose} (default: {seconds:g})")
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    api_key = os.environ.get(KEY_VARIABLE, "").strip() or None
    try:
        tls = _checked_tls(arguments.tls_cert_file, arguments.tls_key_file)
        if arguments.snapshot_file is not None and arguments.snapshot_file.is_dir():
            raise ValueError(f"--snapshot-file {arguments.snapshot_file} is a folder; name a file in it")
        if arguments.parent_fd is not None:
            _check_descriptor(arguments.parent_fd)
        listener = _listen(arguments.host, arguments.port, api_key is not None or arguments.allow_unauthenticated)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        sys.exit(f"kv-conductor: cannot listen on {arguments.host} port {arguments.port}: {error.strerror}")
    configure_logging("conductor", Logging(level=arguments.log_level, format=arguments.log_format))
    options = MotorOptions(
        arguments.identity_mode,
        arguments.offload_ttl_secs,
        arguments.pending_ttl_secs,
        arguments.content_ttl_secs,
        arguments.maintenance_interval_secs,
    )
    # Imported late, so that clients can already connect and wait in the listen queue.
    from coordinator.conductor.server.server import serve

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(serve(listener, api_key, tls, arguments.snapshot_file, arguments.parent_fd, options))
        sys.stderr.flush()
        # Taking millions of blocks and thousands of sockets apart would only delay a restart.
        os._exit(0)


def _checked_tls(cert_file: str | None, key_file: str | None) -> Tls | None:
    if cert_file is None and key_file is None:
        return None
    if cert_file is None or key_file is None:
        raise ValueError("--tls-cert-file and --tls-key-file go together")
    try:
        server_context(cert_file, key_file)
    except OSError as error:
        raise ValueError(f"cannot load the certificate {cert_file} with the key {key_file}: {error}") from None
    return Tls(cert_file=cert_file, key_file=key_file)


def _check_descriptor(descriptor: int) -> None:
    try:
        mode = os.fstat(descriptor).st_mode
    except (OSError, OverflowError):
        raise ValueError(f"--parent-fd {descriptor} is not an open file descriptor") from None
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        raise ValueError(f"--parent-fd {descriptor} is not a pipe")


def _listen(host: str, port: int, may_be_public: bool) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ValueError("--port must be from 0 to 65535")
    found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
        raise ValueError(f"--host {host} is beyond loopback: set {KEY_VARIABLE}, or pass --allow-unauthenticated")
    return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=address[0] == "::")
