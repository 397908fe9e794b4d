"""Claims our ports before anything starts, so that a clash is one clear message."""

import contextlib
import errno
import secrets
import socket
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from coordinator.config.reload import admin_key_guards_conductor
from coordinator.config.schema import LOOPBACK, Config, Picker
from coordinator.process.listening import listening_socket
from engine_adapters.discovery.addresses import host_port, is_wildcard


class PortError(OSError):
    """One of our ports cannot be bound; the message names the setting to change."""


class ClaimedPorts(NamedTuple):
    """The result of binding our ports at start-up."""

    config: Config
    """With real ports in place of 0, and `conductor.urls` naming our own conductor if we run one."""
    admin_socket: socket.socket


class InheritedPorts(NamedTuple):
    """Sockets that we share with the `serve` that we are to replace."""

    inference: Sequence[socket.socket] = ()
    admin: socket.socket | None = None


NOTHING_INHERITED = InheritedPorts()


def claim_ports(config: Config, inherited: InheritedPorts = NOTHING_INHERITED) -> ClaimedPorts:
    listen, conductor = config.listen, config.conductor
    with contextlib.ExitStack() as held:
        # Front ends bind with SO_REUSEPORT, which would let a second coordinator share the port unnoticed.
        if not inherited.inference:
            inference = held.enter_context(_bind(listen.host, listen.port, "listen.port (--port)"))
            listen = replace(listen, port=inference.getsockname()[1])
        else:
            _check_unshared_ports(config)
        admin = inherited.admin or held.enter_context(
            _bind(config.admin.host, config.admin.port, "admin.port (--admin-port)")
        )
        if config.admin.api_key and admin_key_guards_conductor(config):
            # Only a chosen port can have callers from outside. Otherwise front ends need not learn the admin key.
            conductor = replace(conductor, api_key=config.admin.api_key if conductor.port else secrets.token_hex(16))
        if not conductor.urls:
            port = held.enter_context(_bind(conductor.host, conductor.port, "conductor.port")).getsockname()[1]
            conductor = replace(conductor, port=port, urls=(listener_url(conductor.host, port),))
        config = replace(
            config,
            listen=listen,
            admin=replace(config.admin, port=admin.getsockname()[1]),
            conductor=conductor,
            picker=config.picker and _with_real_ports(config.picker, held, bool(inherited.inference)),
        )
        return ClaimedPorts(config, inherited.admin or admin.dup())


def _check_unshared_ports(config: Config) -> None:
    """The `serve` that we replace keeps these until its open requests have ended."""
    listen, conductor = config.listen, config.conductor
    wanted = []
    if not conductor.urls:
        wanted.append((conductor.host, conductor.port, "conductor.port"))
    if listen.callback_port:
        wanted += [(listen.host, listen.callback_port + n, "listen.callback_port") for n in range(listen.processes)]
    for host, port, setting in wanted:
        in_use = f"a takeover cannot share that port, and the old serve goes on; give this one another {setting}, or 0"
        _bind(host, port, setting, in_use).close()


def _with_real_ports(picker: Picker, held: contextlib.ExitStack, takes_over: bool) -> Picker:
    """The picker's ports are bound by gRPC in each front end, and only tried here. A takeover shares them."""
    for key in ("port", "health_port"):
        if (port := getattr(picker, key)) is not None and not (port and takes_over):
            bound = held.enter_context(_bind(picker.host, port, f"picker.{key}"))
            picker = replace(picker, **{key: bound.getsockname()[1]})
    return picker


def listener_url(host: str, port: int, tls: bool = False) -> str:
    """How this machine reaches a listener of its own."""
    if is_wildcard(host):
        host = "::1" if ":" in host else LOOPBACK
    return f"{'https' if tls else 'http'}://{host_port(host, port)}"


def _bind(host: str, port: int, setting: str, in_use: str = "") -> socket.socket:
    try:
        return listening_socket(host, port, backlog=512)
    except OSError as error:
        reason = {
            errno.EADDRINUSE: in_use or f"the port is already in use; stop what holds it, or change {setting}",
            errno.EACCES: f"this user may not use that port; change {setting}",
        }.get(error.errno or 0, "that is not an address of this machine")
        raise PortError(f"cannot listen on {host_port(host, port)}: {reason}") from None
