"""Makes requests wait, before they ask for a rank, while their model is held or has no instance in service."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from coordinator.config.schema import ModelConfig, Scheduling
from coordinator.core.errors import RoutingError
from coordinator.core.fleet import Instance
from coordinator.core.placement import PlacementRequest
from coordinator.routing.catalog import Catalog

RETRY_SECONDS = 5.0


class ModelGate:
    """One front end's waiting requests. They are let through in the order in which they came."""

    def __init__(self) -> None:
        self.waits_for_instances = False
        """Whether any model's requests may wait for an instance."""
        self._limits = Scheduling()
        self._holds: Mapping[str, float] = {}
        self._unserved: dict[str, float] = {}
        """The models with no instance in service, and how long their requests may wait for one."""
        self._waiting: Counter[str] = Counter()
        self._asked_for: set[str] = set()
        self._changed = asyncio.Event()

    def configure(self, limits: Scheduling, models: Iterable[ModelConfig], catalog: Catalog) -> None:
        waits = {model.name: model.autoscaling.wait_seconds for model in models if model.name}
        self.waits_for_instances = any(waits.values())
        self._limits = limits
        self._unserved = {name: seconds for name, seconds in waits.items() if not _can_serve(catalog.by_model[name])}
        self._wake_all()

    def set_holds(self, holds: Mapping[str, float]) -> None:
        """By model, the Unix time at which its hold ends."""
        self._holds = holds
        self._wake_all()

    def is_held(self, request: PlacementRequest) -> bool:
        """Fetching or cancelling a stored response is never held."""
        if (ends := self._holds.get(request.model)) is None or ends <= time.time():
            return False
        return request.route != "other" or request.only_instance is None

    def must_wait(self, request: PlacementRequest) -> bool:
        if request.model in self._unserved and request.only_instance is None:
            self._asked_for.add(request.model)
            if self._unserved[request.model]:
                return True
        return self.is_held(request)

    async def wait(self, request: PlacementRequest, since: float) -> None:
        """Raises RoutingError if too many wait already, or when the request has waited as long as it may."""
        if self._waiting.total() >= self._limits.max_queue_length:
            raise RoutingError("queue_full", f"{self._cause(request)}, and the queue is full", RETRY_SECONDS)
        self._waiting[request.model] += 1
        try:
            while self.must_wait(request):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._seconds_left(request, time.monotonic() - since)):
                        await self._changed.wait()
        finally:
            self._waiting -= Counter([request.model])

    def take_waiting(self) -> dict[str, int]:
        """By model, how many wait. A model that was asked for in vain since the last call is listed too, with 0."""
        asked_for, self._asked_for = self._asked_for, set()
        return dict.fromkeys(asked_for, 0) | self._waiting

    def _seconds_left(self, request: PlacementRequest, waited_seconds: float) -> float:
        """Until its wait may be over with no news. Raises RoutingError if its time is up."""
        held = self.is_held(request)
        if not held and not self._unserved.get(request.model):
            # Its hold has run out since the caller looked.
            return 0.0
        limit_seconds = self._limits.max_queue_seconds if held else self._unserved[request.model]
        limit_seconds = min(limit_seconds, request.max_wait_seconds or limit_seconds)
        if (left_seconds := limit_seconds - waited_seconds) <= 0:
            message = f"{self._cause(request)}, and this request has waited its {limit_seconds:g} s"
            if limit_seconds == request.max_wait_seconds:
                raise RoutingError("wait_too_long", message, RETRY_SECONDS)
            raise RoutingError("queue_timeout" if held else "no_instance", message, RETRY_SECONDS)
        return min(left_seconds, self._holds[request.model] - time.time()) if held else left_seconds

    def _cause(self, request: PlacementRequest) -> str:
        state = "is held by an operator" if self.is_held(request) else "has no instance in service"
        return f"model {request.model!r} {state}"

    def _wake_all(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()


def _can_serve(instances: Sequence[Instance]) -> bool:
    roles = {instance.role for instance in instances if instance.state == "serving"}
    return "mixed" in roles or roles == {"prefill", "decode"}
