"""Everything between a caller and the ranks that is the same for every back end. It lives on one event loop."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.npu_worker.admission import checked
from engine_adapters.npu_worker.core.events import Event
from engine_adapters.npu_worker.ranks.rank import CacheOwner, Rank, RankInfo
from engine_adapters.npu_worker.request import (
    DuplicateRequest,
    EngineUnavailable,
    InvalidRequest,
    Output,
    QueueFull,
    Quotas,
    Request,
    WorkerError,
)
from engine_adapters.npu_worker.settings import Settings
from engine_adapters.npu_worker.text import Detokenizer

log = logging.getLogger(__name__)

OnOutput = Callable[[Output], None]
OnEvents = Callable[[int, list[Event]], None]


@dataclass(slots=True)
class RankTally:
    """Counts one rank's requests and tokens."""

    in_progress: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    finished: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class _OpenRequest:
    request: Request
    rank: int
    on_output: OnOutput
    detokenizer: Detokenizer


@dataclass(slots=True)
class _Sink:
    dispatcher: "Dispatcher"
    rank: int

    def outputs(self, outputs: list[tuple[int, Output]]) -> None:
        for ticket, output in outputs:
            self.dispatcher._deliver(ticket, output)

    def events(self, events: list[Event]) -> None:
        if self.dispatcher.on_events is not None:
            try:
                self.dispatcher.on_events(self.rank, events)
            except Exception:
                log.exception("the callback for the KV events of rank %d failed", self.rank)

    def failed(self, reason: str) -> None:
        self.dispatcher._fail(self.rank, reason)


class Dispatcher:
    """Checks requests, gives each to a rank, and turns the ranks' tokens into text for the caller."""

    info: RankInfo

    def __init__(self, settings: Settings, renderer: ChatRenderer, ranks: list[Rank]) -> None:
        self.settings = settings
        self.renderer = renderer
        self.ranks = ranks
        self.tallies = [RankTally() for _ in ranks]
        self.on_events: OnEvents | None = None
        self.unavailable: str | None = "the engine has not started"
        self.failed = asyncio.Event()
        self._vocab_size: int = renderer.tokenizer.get_vocab_size()
        self._tickets = itertools.count()
        self._ticket_of: dict[str, int] = {}
        self._open: dict[int, _OpenRequest] = {}
        self._held: list[int] = []
        self._hold: tuple[int, asyncio.TimerHandle] | None = None

    async def start(self) -> None:
        starts = [rank.start(_Sink(self, index)) for index, rank in enumerate(self.ranks)]
        infos = []
        for result in await asyncio.gather(*starts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            infos.append(result)
        self.info = min(infos, key=lambda info: info.num_blocks)
        self._vocab_size = self.info.vocab_size or self._vocab_size
        self.unavailable = None

    def stop_all(self) -> None:
        self.unavailable = "the engine has been closed"
        for request_id in list(self._ticket_of):
            self.stop(request_id)
        self._end_hold()

    async def close(self) -> None:
        self.stop_all()
        await asyncio.gather(*(rank.close() for rank in self.ranks))

    @property
    def in_progress(self) -> int:
        return len(self._open)

    def quotas(self, rank: int | None = None) -> Quotas:
        stats = [each.stats() for each in (self.ranks if rank is None else [self.ranks[self._checked_rank(rank)]])]
        return Quotas(
            sum(s.free_blocks for s in stats), sum(s.free_slots for s in stats), sum(s.free_tokens for s in stats)
        )

    def submit(self, request: Request, on_output: OnOutput) -> None:
        """Raises a WorkerError, or else `on_output` is called until an output has a `finish_reason`."""
        if self.unavailable is not None:
            raise EngineUnavailable(self.unavailable)
        if request.id in self._ticket_of:
            raise DuplicateRequest(f"request {request.id!r} is still in flight")
        try:
            self._accept(request, on_output)
        except WorkerError:
            if request.kv_transfer_params and isinstance(rank := self.ranks[0], CacheOwner):
                rank.refuse(request)
            raise

    def _accept(self, request: Request, on_output: OnOutput) -> None:
        request = checked(request, self.info, self._vocab_size, self.renderer.eos_token_ids)
        if request.rank is None:
            rank = min(range(len(self.ranks)), key=lambda index: self.tallies[index].in_progress)
        else:
            rank = self._checked_rank(request.rank)
        tally = self.tallies[rank]
        if tally.in_progress >= self.settings.max_queued and self._queued(rank) >= self.settings.max_queued:
            raise QueueFull(f"the queue of rank {rank} is full ({self.settings.max_queued} requests); try again later")
        ticket = next(self._tickets)
        entry = _OpenRequest(request, rank, on_output, Detokenizer(self.renderer.tokenizer, request))
        if self._hold is None:
            self.ranks[rank].add(ticket, request)
        self._open[ticket] = entry
        self._ticket_of[request.id] = ticket
        tally.in_progress += 1
        tally.prompt_tokens += len(request.prompt_token_ids)
        if self._hold is not None:
            self._held.append(ticket)
            if len(self._held) >= self._hold[0]:
                self._end_hold()

    def stop(self, request_id: str) -> bool:
        ticket = self._ticket_of.get(request_id)
        if ticket is None:
            return False
        if ticket in self._held:
            self._held.remove(ticket)
        self.ranks[self._open[ticket].rank].abort(ticket)
        self._deliver(ticket, Output([], "abort"))
        return True

    def compute_locally(self, request_id: str) -> None:
        """Stops waiting for a peer's KV."""
        ticket = self._ticket_of.get(request_id)
        if ticket is not None and isinstance(rank := self.ranks[self._open[ticket].rank], CacheOwner):
            rank.compute_locally(ticket)

    async def clear_caches(self) -> bool:
        """False if any rank has blocks in use."""
        cleared = [isinstance(rank, CacheOwner) and await rank.clear_cache() for rank in self.ranks]
        return all(cleared)

    def hold(self, count: int, timeout_seconds: float) -> None:
        if self._hold is not None:
            self._hold[1].cancel()
        self._hold = count, asyncio.get_running_loop().call_later(timeout_seconds, self._end_hold)

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold[1].cancel()
        held, self._held, self._hold = self._held, [], None
        for ticket in held:
            if entry := self._open.get(ticket):
                try:
                    self.ranks[entry.rank].add(ticket, entry.request)
                except WorkerError as error:
                    self._deliver(ticket, Output.refusal(error))

    def _queued(self, rank: int) -> int:
        return self.ranks[rank].stats().waiting + sum(self._open[ticket].rank == rank for ticket in self._held)

    def _checked_rank(self, rank: int) -> int:
        if not 0 <= rank < len(self.ranks):
            raise InvalidRequest(f"data_parallel_rank {rank} is out of range [0, {len(self.ranks)}).")
        return rank

    def _deliver(self, ticket: int, output: Output) -> None:
        entry = self._open.get(ticket)
        if entry is None:
            return
        output.request_id = entry.request.id
        rank_finished = output.finish_reason is not None
        entry.detokenizer.fill(output)
        tally = self.tallies[entry.rank]
        tally.output_tokens += len(output.token_ids)
        if output.finish_reason is not None:
            del self._open[ticket], self._ticket_of[entry.request.id]
            tally.in_progress -= 1
            tally.finished[output.finish_reason] += 1
            if output.stop_reason in self.renderer.eos_token_ids:
                output.stop_reason = None
            if not rank_finished:
                self.ranks[entry.rank].abort(ticket)
        try:
            entry.on_output(output)
        except Exception:
            log.exception("the callback of request %r failed, so the request is stopped", entry.request.id)
            if ticket in self._open:
                self.stop(entry.request.id)

    def _fail(self, rank: int, reason: str) -> None:
        self.unavailable = f"rank {rank} failed: {reason}"
        self._held = [ticket for ticket in self._held if self._open[ticket].rank != rank]
        for ticket in [ticket for ticket, entry in self._open.items() if entry.rank == rank]:
            self._deliver(ticket, Output([], "error", error=self.unavailable))
        self.failed.set()
