"""Gets each attempt a placement: from the conductor, or by this front end's own load when there is none."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from coordinator.core.errors import RoutingError, no_instance
from coordinator.core.fitness import why_unfit
from coordinator.core.fleet import RankId
from coordinator.core.placement import Outcome, Placement, PlacementRequest, Refusal, Slice
from coordinator.ipc.channel import Channel, Message
from coordinator.ipc.conductor import (
    Announce,
    Explain,
    Explained,
    Place,
    Placed,
    PrefillDone,
    Refused,
    Release,
    SendSlice,
    SliceDone,
)
from coordinator.ipc.dial import Dial
from coordinator.routing.catalog import Catalog
from coordinator.routing.conductor_links import SILENCE_SECONDS, ConductorLinks
from coordinator.routing.fallback import LoadFallback
from coordinator.routing.foreign_ranks import ForeignRanks
from coordinator.routing.model_gate import ModelGate
from coordinator.routing.slices import SliceSender

_FAILED = Outcome(succeeded=False)


class Lease:
    """One attempt's hold on a rank. Entering it waits for the rank, and leaving it gives the rank back."""

    __slots__ = ("_client", "answer", "number", "outcome", "placed", "prefilled", "request", "sender", "slices")

    def __init__(
        self, client: "ConductorClient", number: int, request: PlacementRequest, sender: SliceSender | None
    ) -> None:
        self.number = number
        self.request = request
        self.sender = sender
        self.placed: Placement | None = None
        self.prefilled = False
        self.outcome = _FAILED
        """What the scheduler is told at the end."""
        self.answer: asyncio.Future[Placement | Refusal | None] | None = None
        self.slices: list[asyncio.Task[None]] = []
        self._client = client

    @property
    def placement(self) -> Placement:
        assert self.placed is not None, "the lease has not been entered"
        return self.placed

    async def __aenter__(self) -> Self:
        """Raises RoutingError."""
        try:
            await self._client.place(self)
        except BaseException:
            self._client.release(self)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._client.release(self)

    def prefill_done(self) -> None:
        if not self.prefilled:
            self.prefilled = True
            self._client.prefill_done(self)

    def move(self, rank: RankId) -> None:
        """For a request that has gone to another rank than the one that was reserved."""
        self._client.move(self, Placement(rank, "load"))

    def stop_slices(self) -> None:
        while self.slices:
            self.slices.pop().cancel()


class ConductorClient:
    """Asks the conductor in charge for placements, and keeps whichever one that is informed of the open leases."""

    def __init__(self, on_notice: Callable[[Any], None], dial: Dial) -> None:
        """`on_notice` is given what other front ends announce through the conductor."""
        self.links = ConductorLinks(self._receive, self._switch, dial)
        self.leases: dict[int, Lease] = {}
        self.fallback = LoadFallback()
        self.gate = ModelGate()
        self._on_notice = on_notice
        self._catalog = Catalog()
        self._numbers = itertools.count(1)
        self._foreign: ForeignRanks | None = None

    def set_catalog(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._foreign = None
        self.fallback.set_fleet(catalog.instances.values(), time.monotonic())

    def lease(self, request: PlacementRequest, sender: SliceSender | None) -> Lease:
        return Lease(self, next(self._numbers), self._avoiding_foreign(request), sender)

    async def place(self, lease: Lease) -> None:
        """A request that was queued when its model came to be held, or lost its last instance, goes back to wait."""
        gate, request, since = self.gate, lease.request, time.monotonic()
        while True:
            if gate.must_wait(request):
                await gate.wait(request, since)
            try:
                await self._place(lease)
                if not gate.is_held(request):
                    return
            except RoutingError as error:
                if error.code != "no_instance" or not gate.must_wait(request):
                    raise
            self.release(lease)
            lease.placed = None

    async def _place(self, lease: Lease) -> None:
        """The wait is bounded by the conductor's queue limit, and by its heartbeat."""
        self.leases[lease.number] = lease
        answer = None
        while answer is None and (channel := self.links.channel) is not None:
            lease.answer = asyncio.get_running_loop().create_future()
            channel.send(Place(lease.number, lease.request))
            answer = await lease.answer
            if isinstance(answer, Placement) and channel is not self.links.channel:
                self.send(Announce(lease.number, lease.request, answer, False))
        if isinstance(answer, Placement):
            if self._is_usable(answer, lease.request):
                lease.placed = answer
                self.fallback.placed_elsewhere(lease.number, lease.request, answer)
                return
            self.send(Release(lease.number, _FAILED))
        elif answer is not None and answer.cause != "no_instance":
            raise _queue_error(answer)
        lease.stop_slices()
        self._catalog.check_fitness(lease.request)
        lease.placed = self.fallback.place(lease.number, lease.request, time.monotonic())
        self.send(Announce(lease.number, lease.request, lease.placed, False))

    async def explain(self, request: PlacementRequest) -> Placement:
        if (channel := self.links.channel) is None:
            raise RoutingError("no_conductor", "no conductor is answering, so requests are routed by load")
        try:
            placement = (
                await channel.call(Explain(0, self._avoiding_foreign(request)), Explained, SILENCE_SECONDS * 2)
            ).placement
        except OSError as error:
            raise RoutingError("no_conductor", "the conductor did not answer") from error
        if placement is None:
            self._catalog.check_fitness(request)
            raise no_instance(request.model)
        return placement

    def prefill_done(self, lease: Lease) -> None:
        self.send(PrefillDone(lease.number))
        self.fallback.prefill_done(lease.number, time.monotonic())

    def move(self, lease: Lease, placement: Placement) -> None:
        self.send(Release(lease.number, _FAILED))
        self.fallback.release(lease.number, _FAILED, time.monotonic())
        lease.placed = placement
        self.send(Announce(lease.number, lease.request, placement, False))
        self.fallback.placed_elsewhere(lease.number, lease.request, placement)

    def release(self, lease: Lease) -> None:
        if self.leases.pop(lease.number, None) is None:
            return
        lease.stop_slices()
        self.send(Release(lease.number, lease.outcome))
        self.fallback.release(lease.number, lease.outcome, time.monotonic())

    def send(self, message: Message) -> None:
        if (channel := self.links.channel) is not None:
            channel.send(message)

    def open_ranks(self) -> Iterator[RankId]:
        for lease in self.leases.values():
            if (placement := lease.placed) is not None:
                yield placement.rank
                if placement.decode_rank is not None:
                    yield placement.decode_rank

    def _avoiding_foreign(self, request: PlacementRequest) -> PlacementRequest:
        if self._foreign is None or self._foreign.serving is not self.links.serving:
            self._foreign = ForeignRanks(self.links.serving, self._catalog)
        return self._foreign.avoided_by(request)

    def _is_usable(self, placement: Placement, request: PlacementRequest) -> bool:
        """The conductor's view of the fleet can be behind ours, another supervisor's, or an older release's."""
        catalog = self._catalog
        for rank in (placement.rank, placement.decode_rank):
            if rank is None:
                continue
            if rank not in catalog.pins or why_unfit(instance := catalog.instances[rank[0]], request):
                return False
            if instance.state != "serving" and instance.id != request.only_instance:
                return False
            if request.among is not None and instance.id not in request.among:
                return False
        return True

    def _receive(self, message: Any) -> None:
        if isinstance(message, Placed):
            self._answer(self.leases.get(message.ticket), message.placement)
        elif isinstance(message, Refused):
            self._answer(self.leases.get(message.ticket), message.refusal)
        elif not isinstance(message, SendSlice):
            self._on_notice(message)
        elif (lease := self.leases.get(message.ticket)) is not None and lease.sender is not None:
            lease.slices.append(asyncio.create_task(self._send_slice(lease.number, lease.sender, message.slice)))

    async def _send_slice(self, number: int, sender: SliceSender, part: Slice) -> None:
        self.send(SliceDone(number, part, await sender.send(part, self._catalog)))

    def _switch(self, previous: Channel | None) -> None:
        for lease in self.leases.values():
            lease.stop_slices()
            if previous is not None:
                previous.send(Release(lease.number, _FAILED))
            if lease.placed is not None:
                self.send(Announce(lease.number, lease.request, lease.placed, lease.prefilled))
            else:
                self._answer(lease, None)

    @staticmethod
    def _answer(lease: Lease | None, answer: Placement | Refusal | None) -> None:
        if lease is not None and lease.answer is not None and not lease.answer.done():
            lease.answer.set_result(answer)


def _queue_error(refusal: Refusal) -> RoutingError:
    if refusal.cause == "queue_full":
        return RoutingError("queue_full", "the queue is full", refusal.retry_after_seconds)
    if refusal.cause == "wait_too_long":
        message = "the fleet cannot start this request within its key's max_queue_seconds"
        return RoutingError("wait_too_long", message, refusal.retry_after_seconds)
    message = "the fleet cannot start this request within scheduler.max_queue_seconds"
    return RoutingError("queue_timeout", message, refusal.retry_after_seconds)
