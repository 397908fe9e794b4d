"""Keeps one of our own programs running."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from engine_adapters.child_imports import import_environment

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5.0
STEADY_SECONDS = 5.0
"""A child that lived this long is not in a crash loop."""


class Child(ABC):
    """A child process that is restarted whenever it exits."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.restarts = 0
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = False

    @abstractmethod
    async def start(self) -> None:
        """Calls `spawn`."""

    @abstractmethod
    def exited(self) -> None:
        """Releases whatever `start` set up."""

    async def spawn(
        self,
        module: str,
        arguments: Sequence[object],
        descriptors: Sequence[int],
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *map(str, (sys.executable, "-m", module, *arguments)),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=descriptors,
            env={**environment, **import_environment()},
        )
        log.debug("started %s as process %d", self.name, self._process.pid)

    async def keep_running(self) -> None:
        pause_seconds = FIRST_PAUSE_SECONDS
        while not self._stopping:
            began = time.monotonic()
            try:
                await self.start()
                assert self._process is not None
                if self._stopping:
                    self.kill()
                status = await self._process.wait()
                fate = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
            except OSError as error:
                fate = f"could not be started: {error}"
            self.exited()
            if time.monotonic() - began > STEADY_SECONDS:
                pause_seconds = FIRST_PAUSE_SECONDS
            # Ctrl-C reaches the children too, and may reach them first.
            await asyncio.sleep(FIRST_PAUSE_SECONDS)
            if not self._stopping:
                log.error("%s %s; restarting it", self.name, fate)
                self.restarts += 1
                await asyncio.sleep(pause_seconds - FIRST_PAUSE_SECONDS)
                pause_seconds = min(2 * pause_seconds, LONGEST_PAUSE_SECONDS)

    def retire(self) -> None:
        """It is not restarted from now on."""
        self._stopping = True

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    async def stop(self, grace_seconds: float) -> None:
        self.retire()
        if self._process is None:
            return
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        try:
            await asyncio.wait_for(self._process.wait(), grace_seconds)
        except TimeoutError:
            log.warning("%s did not stop in %g s; killing it", self.name, grace_seconds)
            self.kill()
            await self._process.wait()

    def _signal(self, number: signal.Signals) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)
