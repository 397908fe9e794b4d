"""A rank in a child process. Ranks that compute need one each: they would queue for one interpreter's lock, and
Ascend's libraries allow one engine a process.
"""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine_adapters.child_imports import import_environment
from engine_adapters.npu_worker.core.events import Event
from engine_adapters.npu_worker.ranks.rank import RankInfo, RankSink, RankStats
from engine_adapters.npu_worker.request import EngineUnavailable, InvalidRequest, Output, Request, SetupError
from engine_adapters.npu_worker.settings import Settings

_EXIT_SECONDS = 20.0
_ANSWER_SECONDS = 10.0


class Start(Struct, tag=True):
    """Tells a rank's process to load the model."""

    settings: Settings
    rank: int
    log_level: int


class Add(Struct, tag=True):
    """Gives a rank's process a request."""

    ticket: int
    request: Request


class Abort(Struct, tag=True):
    """Tells a rank's process to stop a request."""

    ticket: int


class ComputeLocally(Struct, tag=True):
    """Tells a rank's process to compute a prompt whose KV will not come from a peer."""

    ticket: int


class Refuse(Struct, tag=True):
    """Tells a rank's process that a request was refused, so that a peer can free the KV it holds for it."""

    request: Request


class ClearCache(Struct, tag=True):
    """Tells a rank's process to empty its prefix cache."""


class Report(Struct, omit_defaults=True):
    """The one kind of message from a rank's process: its latest outputs, events and figures."""

    info: RankInfo | None = None
    stats: RankStats | None = None
    events: list[Event] = []
    outputs: list[tuple[int, Output]] = []
    cleared: bool | None = None
    failure: str | None = None


Command = Start | Add | Abort | ComputeLocally | Refuse | ClearCache


def write_message(writer: asyncio.StreamWriter, message: Command | Report) -> None:
    data = msgspec.msgpack.encode(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(4) + data)


async def read_messages(reader: asyncio.StreamReader, kind: Any) -> AsyncIterator[Any]:
    decoder = msgspec.msgpack.Decoder(kind)
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            yield decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))


class ProcessRank:
    """A rank that runs in a child process and is reached by messages."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self._start = Start(settings, rank, logging.getLogger(__name__).getEffectiveLevel())
        self._stats = RankStats()
        self._tickets: set[int] = set()
        self._clearings: deque[asyncio.Future[bool]] = deque()
        """One for each ClearCache not yet answered, so that a late answer is not taken for the next one's."""
        self._process: asyncio.subprocess.Process | None = None
        self._listener: asyncio.Task[None] | None = None

    async def start(self, sink: RankSink) -> RankInfo:
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours)
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "engine_adapters.npu_worker.ranks.rank_main", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                env=os.environ | import_environment(),
            )
        write_message(self._writer, self._start)
        reports: AsyncIterator[Report] = read_messages(reader, Report)
        first = await anext(reports, Report(failure=f"rank {self._start.rank} exited while starting"))
        if first.info is None or first.stats is None:
            raise SetupError(first.failure)
        self._stats = first.stats
        self._listener = asyncio.create_task(self._listen(reports, sink))
        return first.info

    def add(self, ticket: int, request: Request) -> None:
        try:
            write_message(self._writer, Add(ticket, request))
        except (OverflowError, TypeError, ValueError) as error:
            raise InvalidRequest(f"the request cannot be passed to its rank: {error}") from None
        self._tickets.add(ticket)

    def abort(self, ticket: int) -> None:
        self._tickets.discard(ticket)
        write_message(self._writer, Abort(ticket))

    def compute_locally(self, ticket: int) -> None:
        write_message(self._writer, ComputeLocally(ticket))

    def refuse(self, request: Request) -> None:
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            write_message(self._writer, Refuse(request))

    async def clear_cache(self) -> bool:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._clearings.append(answer)
        write_message(self._writer, ClearCache())
        await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
        if not answer.done():
            raise EngineUnavailable(f"rank {self._start.rank} did not answer in {_ANSWER_SECONDS:g} s")
        return answer.result()

    def stats(self) -> RankStats:
        # The child's figures are a moment old, but the bound on the queue must hold during a burst.
        running = min(self._stats.running, len(self._tickets))
        return replace(self._stats, running=running, waiting=len(self._tickets) - running)

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
        if self._process is not None:
            self._writer.close()
            try:
                await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
            except TimeoutError:
                self._process.kill()
                await self._process.wait()

    async def _listen(self, reports: AsyncIterator[Report], sink: RankSink) -> None:
        failure = "its process exited"
        try:
            async for report in reports:
                self._stats = report.stats or self._stats
                if report.events:
                    sink.events(report.events)
                self._tickets.difference_update(ticket for ticket, output in report.outputs if output.finish_reason)
                sink.outputs(report.outputs)
                if report.cleared is not None:
                    self._clearings.popleft().set_result(report.cleared)
                if report.failure is not None:
                    failure = report.failure
                    break
        except msgspec.DecodeError as error:
            failure = f"its report cannot be read: {error}"
        sink.failed(failure)
