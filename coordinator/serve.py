"""`kv-coordinator serve`: start, reload and shutdown."""

import argparse
import asyncio
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

import uvloop

from coordinator.config.errors import ConfigError
from coordinator.config.flags import add_config_arguments, config_from_args
from coordinator.config.reload import plan_reload
from coordinator.config.schema import Config
from coordinator.process.file_limit import raise_file_limit
from coordinator.process.logs import configure_logging
from coordinator.supervisor.conductors import ConductorProcess
from coordinator.supervisor.ports import ClaimedPorts, PortError, claim_ports, listener_url
from coordinator.supervisor.runtime import EXIT_SECONDS, Runtime

if TYPE_CHECKING:
    from coordinator.admin.server import AdminServer

log = logging.getLogger(__name__)

PROCESS_NAME = "supervisor"
FEW_OPEN_FILES = 8192


class Supervisor:
    """The main process of `serve`: it starts the children and the admin port, and handles signals."""

    def __init__(self, at_start: Config, claim: ClaimedPorts, read_config: Callable[[], Config]) -> None:
        self._at_start = at_start
        self._claim = claim
        self._read_config = read_config
        self._conductor = None if at_start.conductor.urls else ConductorProcess(claim.config)
        self._runtime = Runtime(claim.config, self._conductor, self._fail)
        self._stop = asyncio.Event()
        self._status = 0
        self._admin: AdminServer | None = None

    async def run(self) -> int:
        runtime, loop = self._runtime, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._on_stop_signal, False)
        loop.add_signal_handler(signal.SIGINT, self._on_stop_signal, True)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        runtime.start_children()
        await asyncio.sleep(0.01)
        # FastAPI takes a while to import, which the children can spend on their own imports.
        from coordinator.admin.server import AdminServer

        admin = self._admin = AdminServer(runtime, self._claim.admin_socket)
        serving = runtime.spawn(admin.serve_until_stopped())
        runtime.start()
        self._announce()
        await self._stop.wait()

        grace_seconds = runtime.config.listen.shutdown_grace_seconds
        log.info("stopping; open requests have %g s to finish", grace_seconds)
        await runtime.stop_children(grace_seconds, on_drained=admin.stop)
        await asyncio.wait([serving], timeout=EXIT_SECONDS)
        await runtime.close()
        log.info("stopped")
        return self._status

    def _announce(self) -> None:
        config = self._runtime.config
        for name, section in (("inference", config.listen), ("admin", config.admin)):
            url = listener_url(section.host, section.port, section.tls is not None)
            log.info("%s on %s%s", name, url, "" if section.host in url else f" (bound to {section.host})")
        log.info("conductor at %s", ", ".join(config.conductor.urls))
        if not self._runtime.membership.members:
            log.warning("no instances are configured; give --engine URL, or add them through the admin API")

    def _begin_stopping(self) -> None:
        self._runtime.retire_children()
        self._stop.set()

    def _on_stop_signal(self, is_interrupt: bool) -> None:
        if self._stop.is_set() and is_interrupt:
            log.warning("interrupted again; stopping at once")
            for child in self._runtime.children:
                child.kill()
        self._begin_stopping()

    def _fail(self, reason: str) -> None:
        if not self._stop.is_set():
            log.error("%s", reason)
            self._status = 1
            self._begin_stopping()

    def _reload(self) -> None:
        runtime = self._runtime
        try:
            config, deferred = plan_reload(self._at_start, runtime.config, self._read_config())
        except ConfigError as error:
            runtime.reload_failed = True
            for fault in str(error).splitlines():
                log.error("reload refused, nothing changed: %s", fault)
            return
        runtime.reload_failed = False
        configure_logging(PROCESS_NAME, config.logging)
        if self._conductor is not None:
            self._conductor.config = config
        # Sent even if nothing changed: front ends take it as the cue to read their certificate again.
        runtime.front_ends.state = None
        runtime.membership.configure(config)
        if self._admin is not None:
            self._admin.renew_certificate()
        log.info("reloaded the settings")
        if deferred:
            log.warning("these settings need a restart and keep their old values: %s", ", ".join(deferred))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Until the service handles it, a reload has nothing to do and must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = config_from_args(args)
    configure_logging(PROCESS_NAME, config.logging)
    if (limit := raise_file_limit()) < FEW_OPEN_FILES:
        log.warning("only %d files may be open, and each request takes two; raise the hard limit (ulimit -Hn)", limit)
    try:
        claim = claim_ports(config)
    except PortError as error:
        log.error("%s", error)
        return 1
    return uvloop.run(Supervisor(config, claim, lambda: config_from_args(args)).run())
