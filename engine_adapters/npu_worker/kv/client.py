"""The transfers that this manager starts, each on a thread of its own, over pooled connections to its peers."""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from engine_adapters.discovery.addresses import is_loopback
from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.frames import Accepted, Confirmed, Received, TransferRequest
from engine_adapters.npu_worker.kv.handshake import HANDSHAKE_SECONDS, Identity
from engine_adapters.npu_worker.kv.settings import SECRET_VARIABLE
from engine_adapters.npu_worker.kv.transport import Region, Transport
from engine_adapters.npu_worker.kv.types import Mismatch, Peer, TransferError

MAX_TRANSFERS = 256
MAX_IDLE_CONNECTIONS = 64
# One call into a transfer library cannot be interrupted, and may overrun the deadline by its own timeout.
_OVERRUN_SECONDS = 60.0


class Transfer:
    """A running pull, whose `done` resolves with None or a TransferError once it has stopped writing blocks."""

    def __init__(self, peer: Peer, request: TransferRequest, region: Region) -> None:
        self.peer = peer
        self.done = Future[None]()
        self.done.set_running_or_notify_cancel()
        self._request = request
        self._region = region
        self._deadline = time.monotonic() + request.seconds
        self._changed = threading.Condition()
        self._aborted = False
        self._connection: Connection | None = None

    def wait(self) -> None:
        """Blocks until the transfer ends or times out, and raises TransferError if it failed."""
        if not wait([self.done], self._seconds_left() + _OVERRUN_SECONDS).done:
            raise TransferError(f"the transfer library is not returning from a call to {self.peer}")
        self.done.result()

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            if self._connection is not None:
                self._connection.interrupt()
            self._changed.notify_all()

    def _seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _opening(self, connection: Connection | None) -> None:
        self._use(connection)

    def _use(self, connection: Connection | None) -> None:
        """Names the connection that `abort` interrupts."""
        with self._changed:
            self._connection = connection
            if connection is not None and self._aborted:
                raise TransferError("aborted")

    def _move(self, connection: Connection, transport: Transport) -> None:
        transport.receive(connection, self._region, self.peer)
        connection.send(Received())
        connection.receive(Confirmed)


class Push(Transfer):
    """A running push, which sends each layer as soon as it has been computed."""

    _ready_layers = 0

    def layer_ready(self, layer: int) -> None:
        """Says that this layer and all before it are in the cache. It never blocks."""
        with self._changed:
            self._ready_layers = max(self._ready_layers, layer + 1)
            self._changed.notify_all()

    def _opening(self, connection: Connection | None) -> None:
        """Even an aborted push goes on until the peer has accepted it, so that the peer learns to stop waiting."""

    def _move(self, connection: Connection, transport: Transport) -> None:
        for region in self._region.by_layer():
            self._await_layer(region.layers.start)
            transport.send(connection, region)
        connection.receive(Received)
        connection.send(Confirmed())

    def _await_layer(self, layer: int) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._aborted or self._ready_layers > layer, self._seconds_left()):
                raise TransferError(f"timed out waiting for layer {layer} to be computed")
            if self._aborted:
                raise TransferError("aborted")


class Client:
    """Runs the transfers that this manager starts, and keeps their connections for reuse."""

    def __init__(self, identity: Identity, transport: Transport) -> None:
        self._identity = identity
        self._transport = transport
        self._lock = threading.Lock()
        self._idle: list[tuple[Peer, Connection]] = []
        self._closed = False
        self.running: set[Transfer] = set()

    def start(self, transfer: Transfer, on_end: Callable[[], None]) -> None:
        """`on_end` runs just before `transfer.done` resolves."""
        with self._lock:
            if not self._closed and len(self.running) < MAX_TRANSFERS:
                self.running.add(transfer)
                threading.Thread(target=self._run, args=(transfer, on_end), name="kv-transfer", daemon=True).start()
                return
        on_end()
        reason = "the cache manager is closed" if self._closed else f"{MAX_TRANSFERS} transfers are already running"
        transfer.done.set_exception(TransferError(reason))

    def link(self, peer: Peer, timeout_seconds: float) -> None:
        try:
            self._keep(peer, self._dial(peer, time.monotonic() + timeout_seconds, lambda _: None))
        except (OSError, ValueError, TransferError) as error:
            raise _named(peer, error) from None

    def unlink(self, peer: Peer | None, timeout_seconds: float) -> None:
        """Aborts the transfers with one peer, or with all, and closes the connections."""
        with self._lock:
            self._closed |= peer is None
            transfers = [transfer for transfer in self.running if peer in (None, transfer.peer)]
        for transfer in transfers:
            transfer.abort()
        wait([transfer.done for transfer in transfers], timeout_seconds)
        while connection := self._take(peer):
            connection.close()

    def _run(self, transfer: Transfer, on_end: Callable[[], None]) -> None:
        failure = connection = None
        try:
            connection = self._open(transfer)
            transfer._use(connection)
            transfer._move(connection, self._transport)
        except Exception as error:
            failure = _named(transfer.peer, TransferError("aborted") if transfer._aborted else error)
        transfer._use(None)
        if connection is not None:
            if failure is None and not transfer._aborted:
                self._keep(transfer.peer, connection)
            else:
                connection.close()
        with self._lock:
            self.running.remove(transfer)
        try:
            on_end()
        finally:
            if failure is None:
                transfer.done.set_result(None)
            else:
                transfer.done.set_exception(failure)

    def _open(self, transfer: Transfer) -> Connection:
        """A connection on which the peer has accepted the request. A pooled one may have been closed meanwhile."""
        while True:
            pooled = self._take(transfer.peer)
            connection = pooled or self._dial(transfer.peer, transfer._deadline, transfer._opening)
            try:
                transfer._opening(connection)
                connection.allow(min(HANDSHAKE_SECONDS, transfer._seconds_left()))
                connection.send(transfer._request)
                connection.receive(Accepted)
                connection.deadline = transfer._deadline
            except BaseException as error:
                transfer._use(None)
                connection.close()
                if pooled is None or not isinstance(error, ConnectionError):
                    raise
            else:
                return connection

    def _dial(self, peer: Peer, deadline: float, use: Callable[[Connection | None], None]) -> Connection:
        if not self._identity.secret and not is_loopback(peer.host):
            raise TransferError(f"set {SECRET_VARIABLE} on both workers to transfer beyond loopback")
        seconds = max(0.001, min(HANDSHAKE_SECONDS, deadline - time.monotonic()))
        connection = Connection(socket.create_connection(peer, seconds))
        try:
            use(connection)
            connection.deadline = min(deadline, time.monotonic() + HANDSHAKE_SECONDS)
            self._identity.greet(connection)
        except BaseException:
            use(None)
            connection.close()
            raise
        return connection

    def _take(self, peer: Peer | None) -> Connection | None:
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if peer in (None, self._idle[index][0]):
                    return self._idle.pop(index)[1]
        return None

    def _keep(self, peer: Peer, connection: Connection) -> None:
        with self._lock:
            self._idle.append((peer, connection))
            if self._closed or len(self._idle) > MAX_IDLE_CONNECTIONS:
                self._idle.pop(0)[1].close()


def _named(peer: Peer, error: Exception) -> TransferError:
    return (Mismatch if isinstance(error, Mismatch) else TransferError)(f"KV transfer with {peer}: {error}")
