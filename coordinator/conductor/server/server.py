"""Runs the service and its HTTP API on one listening socket until it is told to stop."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import signal
import socket
from functools import partial
from pathlib import Path

from coordinator.conductor.motor.api import create_app
from coordinator.conductor.motor.registry import Registry
from coordinator.conductor.motor.wire import MotorOptions
from coordinator.conductor.server.link import ClientLink
from coordinator.conductor.server.port_mux import PortMux
from coordinator.conductor.server.service import ConductorService
from coordinator.config.schema import Tls
from engine_adapters.asgi_server import AsgiServer

log = logging.getLogger(__name__)

LAST_SNAPSHOT_SECONDS = 15.0
_M_MMAP_THRESHOLD = -3


def _tune_memory() -> None:
    # Without this, every full collection would walk all the imported modules while placements wait.
    gc.freeze()
    # Each rank's dictionary is rebuilt now and then. Left to itself, glibc soon keeps the old tables in its heap.
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


async def serve(
    listener: socket.socket,
    api_key: str | None,
    tls: Tls | None,
    snapshot_file: Path | None,
    parent_fd: int | None,
    options: MotorOptions,
) -> None:
    loop = asyncio.get_running_loop()
    service = ConductorService(snapshot_file)
    registry = Registry(service.index, service.ingest, options)
    service.before_fleet_change = registry.yield_to
    new_link = partial(ClientLink, api_key, service.receive, service.link_closed)
    server = AsgiServer(
        create_app(registry, api_key),
        http=partial(PortMux, new_link),
        ws="none",
        lifespan="off",
        date_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
        ssl_certfile=tls.cert_file if tls else None,
        ssl_keyfile=tls.key_file if tls else None,
    )

    def stop() -> None:
        server.stop()
        service.stop()

    def read_parent(descriptor: int) -> None:
        if not os.read(descriptor, 4096):
            loop.remove_reader(descriptor)
            stop()

    loop.add_signal_handler(signal.SIGTERM, stop)
    if parent_fd is None:
        loop.add_signal_handler(signal.SIGINT, stop)
    else:
        # A terminal signals the whole group, and the parent needs us until its requests have drained.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        loop.add_reader(parent_fd, read_parent, parent_fd)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _tune_memory()
    tasks = [asyncio.create_task(work) for work in (service.run(), registry.run(), service.ingest.keep_snapshots())]
    log.info("listening on %s port %d", *listener.getsockname()[:2])
    await server.serve([listener])
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(service.ingest.write_snapshot(), LAST_SNAPSHOT_SECONDS)
