"""The new `serve`'s side of a takeover."""

import contextlib
import logging
import socket
import sys
from abc import ABC, abstractmethod

import msgspec

from coordinator.config.reload import lost_key_fault
from coordinator.config.schema import Config
from coordinator.fleet.member import Wanted
from coordinator.fleet.membership import ADMIN_SOURCE, Conflict
from coordinator.fleet.shares import BadShare
from coordinator.process.listening import bound_to
from coordinator.supervisor.ports import InheritedPorts, PortError
from coordinator.supervisor.runtime import Runtime
from coordinator.supervisor.takeover import protocol
from coordinator.supervisor.takeover.protocol import Offer, Peer, Request
from engine_adapters.discovery.addresses import host_port

log = logging.getLogger(__name__)


class Predecessor(ABC):
    """A running `serve` whose listening sockets we hold too. It serves alone until `replace`."""

    def __init__(self, pid: int, ports: InheritedPorts, offer: Offer, listener: socket.socket | None = None) -> None:
        self.pid = pid
        self.ports = ports
        self.listener = listener
        """The socket on which it waits for successors, and we shall after it."""
        self._offer = offer

    @abstractmethod
    async def replace(self) -> None:
        """Has it stop. Our front ends must be accepting."""

    def restore(self, runtime: Runtime) -> None:
        """Takes on what it was told through its admin API."""
        runtime.membership.merge_overrides(self._offer.overrides)
        for each in self._offer.added:
            try:
                runtime.membership.add(ADMIN_SOURCE, Wanted(each.instance, each.model))
            except (Conflict, BadShare) as error:
                log.warning("an instance that was added through the admin API is not taken over: %s", error)

    def why_not_replace(self, runtime: Runtime) -> str | None:
        """What we would refuse that it serves, apart from models that our settings no longer have."""
        if self._offer.stopping or not self._offer.serving_models:
            return None
        view = runtime.membership.view()
        served = {each.model for each in view.instances.values() if each.state == "serving"}
        lost = [name for name in self._offer.serving_models if name in view.models and name not in served]
        return f"no instance of {', '.join(lost)} is serving" if lost else runtime.unready_reason()


class OfferingPredecessor(Predecessor):
    """One that has given us its sockets."""

    def __init__(self, connection: socket.socket, config: Config, sockets: list[socket.socket], offer: Offer) -> None:
        listener, *sockets = sockets
        inference = bound_to(sockets, config.listen.host, config.listen.port)
        admin = next(iter(bound_to(sockets, config.admin.host, config.admin.port)), None)
        for unused in {*sockets} - {*inference, admin}:
            unused.close()
        super().__init__(Peer.of(connection).pid, InheritedPorts(inference, admin), offer, listener)
        self._connection = connection

    async def replace(self) -> None:
        # One that was stopping may have ended by now.
        with self._connection, contextlib.suppress(OSError):
            self._connection.sendall(protocol.GO)


def ask_for_ports(config: Config, take_over: bool) -> Predecessor | None:
    """None if no `serve` of this user answers for the inference port. Raises PortError if one refuses."""
    if sys.platform != "linux" or not config.listen.port:
        return None
    failure = f"cannot listen on {host_port(config.listen.host, config.listen.port)}"
    with contextlib.ExitStack() as unless_offered:
        connection = unless_offered.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(protocol.ANSWER_SECONDS)
        try:
            connection.connect(protocol.socket_name(config.listen))
            if not Peer.of(connection).is_same_user:
                log.warning("another user's process answers for this port; only that user can take it over")
                return None
            connection.sendall(protocol.line(Request(take_over)))
            sockets, offer = _receive_offer(connection)
        except ConnectionError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise PortError(f"{failure}: the serve that holds the port gave no usable answer: {error}") from None
        if offer.refusal is not None:
            raise PortError(f"{failure}: {offer.refusal}")
        if not offer.stopping and (fault := lost_key_fault(offer.keys_set, config)):
            raise PortError(f"not taking over, so the running serve goes on: {fault}")
        unless_offered.pop_all()
    return OfferingPredecessor(connection, config, sockets, offer)


def _receive_offer(connection: socket.socket) -> tuple[list[socket.socket], Offer]:
    sockets: list[socket.socket] = []
    text = bytearray()
    while not text.endswith(b"\n"):
        data, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, protocol.SOCKETS_AT_ONCE)
        if not data:
            raise ConnectionResetError
        text += data
        for descriptor in descriptors:
            sockets.append(socket.socket(fileno=descriptor))
            sockets[-1].set_inheritable(False)
    return sockets, msgspec.json.decode(text, type=Offer)
