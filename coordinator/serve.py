"""`kv-coordinator serve`: start, takeover, reload and shutdown."""

import argparse
import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

import uvloop

from coordinator.config.errors import ConfigError
from coordinator.config.flags import add_config_arguments, config_from_args
from coordinator.config.reload import plan_reload
from coordinator.config.schema import Config
from coordinator.ipc.front_end import Leaving
from coordinator.process.file_limit import raise_file_limit
from coordinator.process.logs import configure_logging
from coordinator.supervisor.conductors import ConductorProcess
from coordinator.supervisor.fleet_runner import COALESCE_SECONDS
from coordinator.supervisor.ports import NOTHING_INHERITED, ClaimedPorts, PortError, claim_ports, listener_url
from coordinator.supervisor.runtime import EXIT_SECONDS, Runtime
from coordinator.supervisor.saved_cordons import SavedCordons
from coordinator.supervisor.takeover.first_release import find_first_release
from coordinator.supervisor.takeover.offers import Offers, listen_for_successors
from coordinator.supervisor.takeover.predecessor import Predecessor, ask_for_ports
from engine_adapters.discovery.addresses import host_port

if TYPE_CHECKING:
    from coordinator.admin.server import AdminServer

log = logging.getLogger(__name__)

PROCESS_NAME = "supervisor"
FEW_OPEN_FILES = 8192


class Supervisor:
    """The main process of `serve`: it starts the children and the admin port, and handles signals."""

    def __init__(
        self,
        at_start: Config,
        claim: ClaimedPorts,
        read_config: Callable[[Config], Config],
        predecessor: Predecessor | None,
    ) -> None:
        self._predecessor = predecessor
        self._at_start = at_start
        self._claim = claim
        self._read_config = read_config
        self._conductor = None if at_start.conductor.urls else ConductorProcess(claim.config)
        self._runtime = Runtime(claim.config, self._conductor, self._fail)
        if self._conductor is not None and at_start.conductor.snapshot_file is None:
            self._runtime.keep_cordons_in(SavedCordons(claim.config.listen))
        self._stop = asyncio.Event()
        self._skip_delay = asyncio.Event()
        self._offering: asyncio.Task[None] | None = None
        self._status = 0
        self._admin: AdminServer | None = None

    async def run(self) -> int:
        runtime, loop = self._runtime, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._on_stop_signal, False)
        loop.add_signal_handler(signal.SIGINT, self._on_stop_signal, True)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        if (predecessor := self._predecessor) is None:
            runtime.start_children()
        else:
            runtime.front_ends.accepting = False
            predecessor.restore(runtime)
            runtime.start_children(predecessor.ports.inference)
        await asyncio.sleep(0.01)
        # FastAPI takes a while to import, which the children can spend on their own imports.
        from coordinator.admin.server import AdminServer

        admin = self._admin = AdminServer(runtime, self._claim.admin_socket)
        runtime.start()
        if predecessor is not None and not await self._replace(predecessor):
            await runtime.stop_children(grace_seconds=0)
            await runtime.close()
            return self._status
        serving = runtime.spawn(admin.serve_until_stopped())
        self._offer_ports()
        self._announce()
        await self._stop.wait()

        await self._delay_draining()
        grace_seconds = runtime.config.listen.shutdown_grace_seconds
        log.info("stopping; open requests have %g s to finish", grace_seconds)
        await runtime.stop_children(grace_seconds, on_drained=admin.stop)
        await asyncio.wait([serving], timeout=EXIT_SECONDS)
        await runtime.close()
        log.info("stopped")
        return self._status

    async def _replace(self, predecessor: Predecessor) -> bool:
        """Returns False if we stop first, or could not serve what it serves. It then goes on as before."""
        runtime = self._runtime
        log.info("taking over the ports of process %d when ready", predecessor.pid)
        while not (runtime.started or self._stop.is_set()):
            await asyncio.sleep(COALESCE_SECONDS)
        if reason := predecessor.why_not_replace(runtime):
            self._fail(f"not taking over, so process {predecessor.pid} goes on serving: {reason}")
        if not self._stop.is_set():
            await runtime.sync()
            runtime.front_ends.start_accepting()
            await runtime.sync()
        if self._stop.is_set():
            return False
        await predecessor.replace()
        log.info("took over from process %d, which finishes its open requests and ends", predecessor.pid)
        return True

    def _offer_ports(self) -> None:
        runtime, inherited = self._runtime, self._predecessor and self._predecessor.listener
        if listener := inherited or listen_for_successors(runtime.config.listen):
            offers = Offers(runtime, listener, self._claim.admin_socket, self._on_replaced)
            self._offering = runtime.spawn(offers.run())

    def _on_replaced(self) -> None:
        assert self._offering is not None and self._admin is not None
        self._offering.cancel()
        # Probes must reach only the successor, since our /readyz is about to fail.
        self._admin.stop()
        self._runtime.front_ends.send(Leaving(replaced=True))
        self._runtime.retire_children()
        self._skip_delay.set()
        self._stop.set()

    async def _delay_draining(self) -> None:
        """Serves on while load balancers notice that /readyz fails."""
        seconds = self._runtime.config.listen.drain_delay_seconds
        if seconds and not self._skip_delay.is_set():
            log.info("no longer ready; new requests are served for %g s more", seconds)
            self._runtime.front_ends.send(Leaving())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._skip_delay.wait(), seconds)

    def _announce(self) -> None:
        config = self._runtime.config
        for name, section in (("inference", config.listen), ("admin", config.admin)):
            url = listener_url(section.host, section.port, section.tls is not None)
            log.info("%s on %s%s", name, url, "" if section.host in url else f" (bound to {section.host})")
        if (picker := config.picker) is not None:
            log.info("endpoint picker on %s", host_port(picker.host, picker.port))
        log.info("conductor at %s", ", ".join(config.conductor.urls))
        if not self._runtime.membership.members:
            log.warning("no instances are configured; give --engine URL, or add them through the admin API")

    def _begin_stopping(self, at_once: bool) -> None:
        self._runtime.stopping = True
        if at_once or not self._runtime.config.listen.drain_delay_seconds:
            self._runtime.retire_children()
            self._skip_delay.set()
        self._stop.set()

    def _on_stop_signal(self, is_interrupt: bool) -> None:
        if at_once := self._stop.is_set() and is_interrupt:
            log.warning("interrupted again; stopping at once")
            for child in self._runtime.children:
                child.kill()
        self._begin_stopping(at_once)

    def _fail(self, reason: str) -> None:
        if not self._stop.is_set():
            log.error("%s", reason)
            self._status = 1
            self._begin_stopping(at_once=True)

    def _reload(self) -> None:
        runtime = self._runtime
        try:
            config, deferred = plan_reload(self._at_start, runtime.config, self._read_config(runtime.config))
            runtime.membership.check_config(config)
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
    parser.add_argument(
        "--take-over",
        action="store_true",
        help="replace the serve that holds the inference port, once this one is ready",
    )


def run(args: argparse.Namespace) -> int:
    # Until the service handles it, a reload has nothing to do and must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = config_from_args(args)
    configure_logging(PROCESS_NAME, config.logging)
    if (limit := raise_file_limit()) < FEW_OPEN_FILES:
        log.warning("only %d files may be open, and each request takes two; raise the hard limit (ulimit -Hn)", limit)
    try:
        predecessor = ask_for_ports(config, args.take_over)
        if predecessor is None and args.take_over:
            predecessor = find_first_release(config)
        claim = claim_ports(config, predecessor.ports if predecessor else NOTHING_INHERITED)
    except PortError as error:
        log.error("%s", error)
        return 1
    return uvloop.run(Supervisor(config, claim, lambda running: config_from_args(args, running), predecessor).run())
