"""Answers the peers that dial this manager, with a thread for each connection."""

import contextlib
import logging
import socket
import threading
import time

from engine_adapters.npu_worker.kv.connection import Connection
from engine_adapters.npu_worker.kv.frames import Accepted, Confirmed, Received, TransferRefused, TransferRequest
from engine_adapters.npu_worker.kv.handshake import HANDSHAKE_SECONDS, Identity
from engine_adapters.npu_worker.kv.settings import SettingsError
from engine_adapters.npu_worker.kv.store import Store
from engine_adapters.npu_worker.kv.transport import Region, Transport
from engine_adapters.npu_worker.kv.types import Mismatch, Peer, TransferError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 512
IDLE_SECONDS = 120.0


class Server:
    """Accepts peers' connections and serves the transfers that they ask for."""

    def __init__(self, address: Peer, identity: Identity, store: Store, transport: Transport) -> None:
        self._identity = identity
        self._store = store
        self._transport = transport
        self._lock = threading.Lock()
        self._serving: dict[Connection, threading.Thread] = {}
        self._closed = threading.Event()
        try:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            self._listener = socket.create_server(address, family=family, backlog=MAX_CONNECTIONS)
        except (OSError, OverflowError) as error:
            raise SettingsError(f"cannot listen for KV transfers on {address}: {error}") from None
        self.port: int = self._listener.getsockname()[1]
        # Not every system wakes an accept when its socket is shut down.
        self._listener.settimeout(1.0)
        self._acceptor = threading.Thread(target=self._accept, name="kv-accept", daemon=True)
        self._acceptor.start()

    def close(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(timeout_seconds)
        self._listener.close()
        with self._lock:
            threads = list(self._serving.values())
            for connection in self._serving:
                # The store has interrupted the transfers. One that has just ended is still owed its confirmation.
                connection.stop_reading()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                sock, address = self._listener.accept()
                connection = Connection(sock)
            except OSError:
                self._closed.wait(0.01)
                continue
            with self._lock:
                if len(self._serving) >= MAX_CONNECTIONS:
                    connection.close()
                    continue
                thread = threading.Thread(target=self._serve, args=(connection, address[0]), daemon=True)
                self._serving[connection] = thread
                thread.start()

    def _serve(self, connection: Connection, host: str) -> None:
        try:
            connection.allow(HANDSHAKE_SECONDS)
            self._identity.admit(connection)
            while True:
                connection.allow(IDLE_SECONDS)
                self._answer(connection, connection.receive(TransferRequest))
        except OSError as error:
            log.debug("KV connection from %s ended: %s", host, error)
        except TransferError as error:
            log.warning("KV connection from %s closed: %s", host, error)
        except Exception:
            log.exception("KV transfer with %s failed", host)
        finally:
            with self._lock:
                del self._serving[connection]
            connection.close()

    def _answer(self, connection: Connection, request: TransferRequest) -> None:
        connection.allow(request.seconds)
        try:
            claim = self._store.claim(request, connection.interrupt)
        except TransferError as error:
            connection.send(TransferRefused(str(error), mismatch=isinstance(error, Mismatch)))
            return
        region = Region(claim.lease.cache, list(claim.blocks), claim.layers)
        moved = False
        try:
            connection.send(Accepted())
            if request.write:
                for layer in region.by_layer():
                    self._transport.receive(connection, layer, None)
                connection.send(Received())
                connection.receive(Confirmed)
            else:
                self._transport.send(connection, region)
                connection.receive(Received)
            moved = True
        finally:
            self._store.settle(claim, moved, request.keep)
        if not request.write:
            connection.send(Confirmed())
