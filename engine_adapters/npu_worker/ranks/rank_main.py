"""The child process behind a ProcessRank. It ends when its socket closes, so it never outlives the worker."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator

from engine_adapters.npu_worker.assembly import build_computing_rank
from engine_adapters.npu_worker.core.events import Event
from engine_adapters.npu_worker.ranks.process_rank import (
    Abort,
    Add,
    ClearCache,
    Command,
    ComputeLocally,
    Refuse,
    Report,
    Start,
    read_messages,
    write_message,
)
from engine_adapters.npu_worker.ranks.rank import CacheOwner, Rank
from engine_adapters.npu_worker.request import Output, SetupError, WorkerError

_STATS_SECONDS = 0.05


class _Parent:
    def __init__(self, writer: asyncio.StreamWriter, rank: Rank) -> None:
        self._writer = writer
        self._rank = rank

    def outputs(self, outputs: list[tuple[int, Output]]) -> None:
        write_message(self._writer, Report(stats=self._rank.stats(), outputs=outputs))

    def events(self, events: list[Event]) -> None:
        write_message(self._writer, Report(events=events))

    def failed(self, reason: str) -> None:
        write_message(self._writer, Report(failure=reason))

    async def report_stats(self) -> None:
        """Blocks also come free between steps, as leases end."""
        reported = None
        while True:
            await asyncio.sleep(_STATS_SECONDS)
            if (stats := self._rank.stats()) != reported:
                write_message(self._writer, Report(stats=stats))
                reported = stats

    async def obey(self, command: Command) -> None:
        rank = self._rank
        match command:
            case Add(ticket, request):
                try:
                    rank.add(ticket, request)
                except WorkerError as error:
                    self.outputs([(ticket, Output.refusal(error))])
            case Abort(ticket):
                rank.abort(ticket)
            case ComputeLocally(ticket) if isinstance(rank, CacheOwner):
                rank.compute_locally(ticket)
            case Refuse(request) if isinstance(rank, CacheOwner):
                rank.refuse(request)
            case ClearCache():
                write_message(self._writer, Report(cleared=isinstance(rank, CacheOwner) and await rank.clear_cache()))


async def _run(descriptor: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    commands: AsyncIterator[Command] = read_messages(reader, Command)
    start = await anext(commands, None)
    if not isinstance(start, Start):
        return
    logging.basicConfig(format=f"%(asctime)s %(levelname)s npu-worker rank {start.rank}: %(message)s")
    logging.getLogger("engine_adapters").setLevel(start.log_level)
    try:
        rank = build_computing_rank(start.settings, start.rank)
        parent = _Parent(writer, rank)
        write_message(writer, Report(info=await rank.start(parent), stats=rank.stats()))
    except SetupError as error:
        write_message(writer, Report(failure=str(error)))
        return
    reporter = asyncio.create_task(parent.report_stats())
    async for command in commands:
        await parent.obey(command)
    reporter.cancel()
    await rank.close()


if __name__ == "__main__":
    # A signal to the whole process group is for the worker, which first lets open requests finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_run(int(sys.argv[1])))
