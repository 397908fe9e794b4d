"""What two `serve` processes say to each other, over a Unix socket that is named after the inference port.

The new one sends a Request. The running one sends its listening sockets and an Offer, and goes on serving. When the
new one is ready it sends GO; if it closes the connection instead, nothing has changed. Messages are lines of JSON.
They pass between releases, so fields may be added but never changed.
"""

import os
import socket
import struct
from typing import NamedTuple

import msgspec
from msgspec import Struct

from coordinator.config.schema import InstanceConfig, Listen
from coordinator.core.overrides import Override

GO = b"go\n"
ANSWER_SECONDS = 10.0
SOCKETS_AT_ONCE = 200
"""Linux passes at most 253 descriptors in one message."""
WITH_SOCKETS = b" "
"""Descriptors can travel only with some data."""


class Request(Struct):
    """A new `serve` asks for the ports."""

    take_over: bool
    """Without it, only a `serve` that is already stopping gives them."""


class AddedInstance(Struct):
    """An instance that came through the admin API, and so is in no file."""

    instance: InstanceConfig
    model: str | None


class Offer(Struct, kw_only=True):
    """The answer to a Request: a refusal, or what the running `serve` knows that the new one cannot find out."""

    refusal: str | None = None
    stopping: bool = False
    serving_models: list[str] = []
    added: list[AddedInstance] = []
    overrides: list[Override] = []
    """Cordons, holds and the like."""
    keys_set: list[str] = []
    """The names of the settings that put a key on a port."""


class Peer(NamedTuple):
    """The process at the other end of a Unix socket."""

    pid: int
    uid: int

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return cls(pid, uid)

    @property
    def is_same_user(self) -> bool:
        return self.uid == os.geteuid()


def socket_name(listen: Listen) -> str:
    """In Linux's abstract namespace. Like a port, it belongs to one network namespace, and leaves no file behind."""
    return f"\0kv-coordinator/{listen.port}/{listen.host}"[:107]


def line(message: Request | Offer) -> bytes:
    return msgspec.json.encode(message) + b"\n"
