"""Holds and resumes a model's traffic, and clears its engines' caches, as a weight update needs."""

import asyncio
import logging
import time

from msgspec import Struct

from coordinator.config.urls import base_url
from coordinator.fleet.holds import CLEARING, HOLD
from coordinator.fleet.member import Member
from coordinator.supervisor.runtime import Runtime
from engine_adapters.discovery.client import EngineClient, EngineError

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.25
IDLE_CHECKS = 2
"""Another replica hears of a hold a moment after we do, so one look is not enough."""
CALL_SECONDS = 30.0
"""For an engine to clear its cache."""


class ControlError(Exception):
    """The model is not in the state that the call needs."""


class Cleared(Struct):
    """What became of one instance's cache."""

    id: str
    cleared: bool
    error: str | None = None


class ModelControl:
    """Every wait here has a time limit, and every hold ends by itself."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._clearing: set[str] = set()

    async def hold(self, model: str, seconds: float, wait_seconds: float) -> None:
        """Returns when no request is open; `seconds` count from then. Raises ControlError if that takes too long."""
        log.info("holding the requests for %s", model)
        await self._set(HOLD, model, wait_seconds + seconds)
        still_open = await self._until_idle(model, time.monotonic() + wait_seconds)
        if self._runtime.membership.overrides.get(HOLD, model, float) is None:
            raise ControlError(f"{model} was resumed while this call waited")
        await self._set(HOLD, model, seconds)
        if still_open:
            raise ControlError(
                f"requests still open after {wait_seconds:g} s: {still_open}; "
                f"{model} stays held for {seconds:g} s, so call again, cancel them, or resume"
            )

    async def resume(self, model: str) -> None:
        log.info("resuming the requests for %s", model)
        await self._set(HOLD, model, None)

    async def clear_caches(self, model: str, wait_seconds: float) -> list[Cleared]:
        """Holds the model meanwhile, since engines clear only when idle. Raises ControlError if none was asked."""
        if model in self._clearing:
            raise ControlError(f"the caches of {model} are being cleared already")
        deadline = time.monotonic() + wait_seconds
        self._clearing.add(model)
        try:
            await self._set(CLEARING, model, wait_seconds + CALL_SECONDS + 1)
            if still_open := await self._until_idle(model, deadline):
                raise ControlError(f"requests still open after {wait_seconds:g} s: {still_open}; nothing was cleared")
            return await asyncio.gather(*(self._clear(member, deadline) for member in self._members(model)))
        finally:
            self._clearing.remove(model)
            await self._set(CLEARING, model, None)

    async def _set(self, kind: str, model: str, seconds: float | None) -> None:
        membership, now = self._runtime.membership, time.time()
        membership.overrides.set(kind, model, None if seconds is None else now + seconds, now)
        membership.changed()
        await self._runtime.sync()

    def _members(self, model: str) -> list[Member]:
        return [member for member in self._runtime.membership.members.values() if member.model == model]

    async def _until_idle(self, model: str, deadline: float) -> int:
        """Returns how many requests are still open."""
        idle_checks = 0
        while idle_checks < IDLE_CHECKS:
            await asyncio.sleep(CHECK_SECONDS)
            still_open = await self._open_requests(model)
            if still_open and time.monotonic() >= deadline:
                return still_open
            idle_checks = 0 if still_open else idle_checks + 1
        return 0

    async def _open_requests(self, model: str) -> int:
        """The conductor counts every replica's. Our front ends' count serves while there is no conductor."""
        status, own = await self._runtime.conductors.status(), self._runtime.front_ends.open_requests()
        loads = [rank.load for rank in status.ranks if rank.model == model] if status else []
        shared = sum(load.in_flight + load.queued for load in loads)
        return max(shared, sum(own[member.id] for member in self._members(model)))

    async def _clear(self, member: Member, deadline: float) -> Cleared:
        if error := await _ask_to_clear(member, deadline):
            log.warning("%s did not clear its cache: %s", member.id, error)
            return Cleared(member.id, False, error)
        log.info("%s has cleared its cache", member.id)
        # An idle engine announces it only with its next step.
        conductors = self._runtime.conductors
        await asyncio.gather(*(conductors.resync((member.id, rank), replay=False) for rank in member.dp_ranks))
        return Cleared(member.id, True)


async def _ask_to_clear(member: Member, deadline: float) -> str | None:
    """Returns why it did not. An engine that is busy is asked again until the deadline."""
    if member.resolution is None or member.state == "down":
        return f"it is down ({member.error or 'it has not answered yet'})"
    settings, engine = member.wanted.instance, member.resolution.instance.engine
    client = EngineClient(base_url(settings.url), settings.api_key, settings.ca_file, CALL_SECONDS)
    try:
        while refusal := await client.clear_cache(engine):
            if not refusal.is_busy or time.monotonic() + CHECK_SECONDS >= deadline:
                return refusal.reason
            await asyncio.sleep(CHECK_SECONDS)
    except EngineError as error:
        return str(error)
    finally:
        await client.close()
    return None
