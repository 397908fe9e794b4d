"""Gets each attempt a placement: from the conductor, or by this front end's own load when there is none."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from msgspec.structs import replace

from coordinator.core.fleet import RankId
from coordinator.core.placement import Outcome, Placement, PlacementRequest, Refusal
from coordinator.ipc.channel import Channel, Message
from coordinator.ipc.conductor import Announce, Explain, Explained, Place, Placed, PrefillDone, Refused, Release
from coordinator.proxy.errors import ApiError, no_instance
from coordinator.routing.catalog import Catalog
from coordinator.routing.conductor_links import SILENCE_SECONDS, ConductorLinks
from coordinator.scheduler.local import LocalScheduler

_FAILED = Outcome(succeeded=False)


class Lease:
    """One attempt's reservation. Leaving the `with` block releases it, in whatever phase."""

    def __init__(self, placer: "ConductorClient", number: int, demand: PlacementRequest) -> None:
        self.number = number
        self.demand = demand
        self.placement: Placement | None = None
        self.prefilled = False
        self.outcome = _FAILED
        self.answer: asyncio.Future[Placement | Refusal | None] | None = None
        self._placer = placer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._placer.release(self)

    def prefill_done(self) -> None:
        if not self.prefilled:
            self.prefilled = True
            self._placer.prefill_done(self)


class ConductorClient:
    def __init__(self, on_notice: Callable[[Any], None]) -> None:
        self.conductors = ConductorLinks(self._receive, self._switch)
        self._on_notice = on_notice
        self._catalog = Catalog()
        self._local = LocalScheduler()
        self._tickets: dict[int, Lease] = {}
        self._unknown_locally: dict[int, Placement] = {}
        """The local scheduler hears of the conductor's placements only when it is needed."""
        self._numbers = itertools.count(1)

    def set_catalog(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._local.set_fleet(list(catalog.instances.values()), time.monotonic())

    def ticket(self, demand: PlacementRequest) -> Lease:
        ticket = Lease(self, next(self._numbers), demand)
        self._tickets[ticket.number] = ticket
        return ticket

    async def place(self, ticket: Lease) -> Placement:
        """The wait is bounded by the conductor's queue limit, and by its heartbeat."""
        answer = None
        while answer is None and (channel := self.conductors.channel) is not None:
            ticket.answer = asyncio.get_running_loop().create_future()
            channel.send(Place(ticket.number, ticket.demand))
            answer = await ticket.answer
            if isinstance(answer, Placement) and channel is not self.conductors.channel:
                self.send(Announce(ticket.number, ticket.demand, answer, False))
        if isinstance(answer, Placement):
            if self._is_usable(answer, ticket.demand):
                ticket.placement = self._unknown_locally[ticket.number] = answer
                return answer
            self.send(Release(ticket.number, _FAILED))
        elif answer is not None and answer.cause != "no_instance":
            raise _queue_error(answer)
        ticket.placement = placement = self._place_locally(ticket.number, ticket.demand)
        self.send(Announce(ticket.number, ticket.demand, placement, False))
        return placement

    async def explain(self, demand: PlacementRequest) -> Placement:
        if (channel := self.conductors.channel) is None:
            raise ApiError(503, "no_conductor", "no conductor is answering, so requests are routed by load")
        try:
            placement = (await channel.call(Explain(0, demand), Explained, SILENCE_SECONDS * 2)).placement
        except OSError as error:
            raise ApiError(503, "no_conductor", "the conductor did not answer") from error
        if placement is None:
            raise no_instance(demand.model)
        return placement

    def prefill_done(self, ticket: Lease) -> None:
        self.send(PrefillDone(ticket.number))
        if ticket.number not in self._unknown_locally:
            self._local.prefill_done(ticket.number, time.monotonic())

    def release(self, ticket: Lease) -> None:
        del self._tickets[ticket.number]
        self.send(Release(ticket.number, ticket.outcome))
        if self._unknown_locally.pop(ticket.number, None) is None:
            self._local.release(ticket.number, ticket.outcome, time.monotonic())

    def send(self, message: Message) -> None:
        if (channel := self.conductors.channel) is not None:
            channel.send(message)

    def open_ranks(self) -> Iterator[RankId]:
        for ticket in self._tickets.values():
            if (placement := ticket.placement) is not None:
                yield placement.rank
                if placement.decode_rank is not None:
                    yield placement.decode_rank

    def _is_usable(self, placement: Placement, demand: PlacementRequest) -> bool:
        """The conductor's view of the fleet can be a moment behind ours, or be another supervisor's."""
        catalog = self._catalog
        return all(
            rank in catalog.pins and (catalog.instances[rank[0]].state == "serving" or rank[0] == demand.only_instance)
            for rank in (placement.rank, placement.decode_rank)
            if rank is not None
        )

    def _place_locally(self, number: int, demand: PlacementRequest) -> Placement:
        now = time.monotonic()
        for other, placement in self._unknown_locally.items():
            ticket = self._tickets[other]
            self._local.announce(other, ticket.demand, placement, ticket.prefilled, now)
        self._unknown_locally.clear()
        answer = self._local.place(number, demand, now)
        if isinstance(answer, Refusal):
            raise no_instance(demand.model)
        return replace(answer, reason="no_conductor", miss_cause=None)

    def _receive(self, message: Any) -> None:
        if isinstance(message, Placed):
            self._answer(self._tickets.get(message.ticket), message.placement)
        elif isinstance(message, Refused):
            self._answer(self._tickets.get(message.ticket), message.refusal)
        else:
            self._on_notice(message)

    def _switch(self, previous: Channel | None) -> None:
        for ticket in self._tickets.values():
            if previous is not None:
                previous.send(Release(ticket.number, _FAILED))
            if ticket.placement is not None:
                self.send(Announce(ticket.number, ticket.demand, ticket.placement, ticket.prefilled))
            else:
                self._answer(ticket, None)

    @staticmethod
    def _answer(ticket: Lease | None, answer: Placement | Refusal | None) -> None:
        if ticket is not None and ticket.answer is not None and not ticket.answer.done():
            ticket.answer.set_result(answer)


def _queue_error(refusal: Refusal) -> ApiError:
    if refusal.cause == "queue_full":
        return ApiError(429, refusal.cause, "the queue is full", refusal.retry_after_seconds)
    return ApiError(503, refusal.cause, "the request waited too long in the queue", refusal.retry_after_seconds)
