"""The calls that keep one member up to date: health, discovery, load, the token comparison and breaker probes."""

import asyncio
import contextlib
import json
import logging
import math
import secrets
import time
from typing import Protocol

from coordinator.config.schema import Health
from coordinator.config.urls import base_url
from coordinator.core.fleet import EngineLoad, Instance
from coordinator.fleet.breaker import Breaker
from coordinator.fleet.member import Member
from coordinator.fleet.membership import Membership
from coordinator.fleet.periodic import MIN_REPEAT_SECONDS, PeriodicCheck
from coordinator.fleet.token_check import Sample, TokenVerdict, judge_tokens
from coordinator.ipc.front_end import Tokenize, Tokenized
from engine_adapters.chat.dialects import as_tokenized
from engine_adapters.chat.probes import probe_requests, tokenize_body, trait_requests, traits_label
from engine_adapters.discovery.client import EngineClient, EngineError
from engine_adapters.discovery.load import LoadReading

log = logging.getLogger(__name__)

REFRESH_INTERVALS = 15
"""How many health intervals apart we look for new adapters, and for restarts that left no other trace."""
DISCOVERY_TRIES = 3
PROBE_TOKEN = secrets.token_hex(8)
"""Tells this process's health probes from all others."""


class WatcherHost(Protocol):
    """What a Watcher needs from the process that runs it."""

    async def tokenize(self, request: Tokenize) -> Tokenized:
        """Raises OSError if no front end answers."""

    async def before_settling(self, member: Member) -> None:
        """Waits for whatever else the member needs before it can make the coordinator ready."""

    def report_load(self, loads: list[EngineLoad]) -> None: ...


class Watcher:
    """Polls one engine, and keeps its Member up to date."""

    def __init__(self, member: Member, membership: Membership, host: WatcherHost) -> None:
        self.member = member
        self.settings = member.wanted.instance
        self._membership = membership
        self._host = host
        self._client = EngineClient(
            base_url(self.settings.url), self.settings.api_key, self.settings.ca_file, probe_token=PROBE_TOKEN
        )
        self._health = PeriodicCheck(self._probe_health)
        self._discovery = PeriodicCheck(self._refresh)
        self._models = PeriodicCheck(self._read_models)
        self._load = PeriodicCheck(self._read_load)
        self._tokens = PeriodicCheck(self._compare_tokens)
        self._breaker = PeriodicCheck(self._probe_breaker)
        self.is_reading_models = False
        self._suspect = True
        self._reconnections, self._was_kept = 0, True
        self._partial_discoveries = 0
        self._reading: LoadReading | None = None
        self._compared: object = None

    @property
    def _limits(self) -> Health:
        return self._membership.config.health

    async def run(self) -> None:
        checks = (self._health, self._discovery, self._models, self._load, self._tokens, self._breaker)
        try:
            async with asyncio.TaskGroup() as group:
                for check in checks:
                    group.create_task(check.run())
        finally:
            await self._client.close()

    def connection_failed(self) -> None:
        """A front end could not reach the engine: it may be gone, or may have restarted since the last probe."""
        self._suspect = True
        self._health.wake()

    def read_models_now(self) -> None:
        """A client asked for a name that nobody lists. It may be an adapter that has just been loaded."""
        self.is_reading_models = True
        self._models.wake()

    def fleet_changed(self) -> None:
        if self._comparison_key() != self._compared:
            self._tokens.wake()
        if self._breaker_is_open():
            self._breaker.wake()

    async def _probe_health(self) -> float:
        member, began = self.member, time.monotonic()
        before = member.liveness.state
        self._client.timeout_seconds = self._limits.timeout_seconds
        try:
            await self._client.check_health(member.liveness.is_in_use(began))
        except EngineError as error:
            member.liveness.failed(error.failure, began, time.monotonic(), self._limits)
            self._suspect |= member.liveness.failures > 0
            if member.liveness.state != "up":
                self._report(str(error))
        else:
            self._note_reconnections()
            if before == "down":
                member.asleep = False
                await self._discover()
                # This reading can reveal a restart, which the conductor should hear of before any new request.
                await self._fetch_load()
                member.breaker, member.settled, self._compared = Breaker(), False, None
            elif self._suspect:
                self._discovery.wake()
            member.liveness.passed()
            if member.resolution is not None:
                member.error = None
        if member.liveness.state != before:
            self._membership.changed()
        if member.state == "down":
            self._settle()
        return member.liveness.probe_interval_seconds(self._limits)

    def _note_reconnections(self) -> None:
        """A lost connection hints at a restart between two probes, unless this engine closes every connection."""
        was_kept, self._was_kept = self._was_kept, self._client.reconnections == self._reconnections
        self._reconnections = self._client.reconnections
        self._suspect |= was_kept and not self._was_kept

    def _report(self, error: str) -> None:
        if error != self.member.error:
            log.warning("%s: %s%s", self.member.id, error, "" if self.member.facts else "; it joins when it is healthy")
        self.member.error = error

    def _settle(self) -> None:
        if not self.member.settled:
            self.member.settled = True
            self._membership.changed()

    async def _refresh(self) -> float:
        member = self.member
        if member.liveness.state == "up" and member.facts is not None:
            with contextlib.suppress(EngineError):
                if self._suspect or await self._client.may_have_changed(member.facts):
                    await self._discover()
            if member.tokens.may_improve:
                self._compared = None
                self._tokens.wake()
        return REFRESH_INTERVALS * self._limits.interval_seconds

    async def _read_models(self) -> float:
        facts = self.member.facts
        try:
            with contextlib.suppress(EngineError):
                wanted = self.is_reading_models and self.member.liveness.state == "up"
                if wanted and facts is not None and await self._client.lists_other_models(facts):
                    await self._discover()
        finally:
            self.is_reading_models = False
        return math.inf

    async def _discover(self) -> None:
        member, known = self.member, self.member.facts
        self._suspect = False
        facts = await self._client.discover(self.settings.engine)
        # A route that failed just now must not erase what it told before, unless it goes on failing.
        if set(facts.unanswered) - set(known.unanswered if known and not self._partial_discoveries else ()):
            self._partial_discoveries += 1
            self._suspect = self._partial_discoveries < DISCOVERY_TRIES or member.liveness.failures > 0
            if self._suspect and known is not None:
                return
        if not self._suspect:
            self._partial_discoveries = 0
        if known is not None and facts.started != known.started:
            self._restarted()
        error = member.error
        self._membership.discovered(member, facts)
        if member.resolution is None and member.error != error:
            log.warning("%s: %s", member.id, member.error)

    def _restarted(self) -> None:
        self.member.breaker, self._compared = Breaker(), None
        self._membership.changed()

    async def _read_load(self) -> float:
        if self.member.liveness.state != "down":
            await self._fetch_load()
        return self._limits.interval_seconds

    async def _fetch_load(self) -> None:
        if (facts := self.member.facts) and facts.load_route:
            with contextlib.suppress(EngineError):
                self._take_reading(await self._client.read_load(facts.load_route))

    def _take_reading(self, reading: LoadReading) -> None:
        member, last = self.member, self._reading
        self._reading = reading
        if member.asleep != bool(reading.asleep):
            member.asleep = bool(reading.asleep)
            self._membership.changed()
        if last is not None:
            before, now = last.tokens_total, reading.tokens_total
            if before is not None and now is not None and now > before:
                member.liveness.progressed_at = time.monotonic()
            if reading.started != last.started or (before is not None and now is not None and now < before):
                member.restarted_at = time.time()
                self._restarted()
                self._suspect = True
                self._discovery.wake()
        ranks = [rank for rank in member.dp_ranks if rank in reading.ranks]
        self._host.report_load([EngineLoad(member.id, rank, *reading.ranks[rank]) for rank in ranks])

    def _comparison_key(self) -> object:
        """What the token verdict depends on; None while there is nothing to compare."""
        if self.member.resolution is None or self.member.liveness.state != "up":
            return None
        instance = self.member.resolution.instance
        return self._membership.view().models.get(instance.model), instance.dialect, instance.served_names

    async def _compare_tokens(self) -> float:
        member, key = self.member, self._comparison_key()
        if key is None or key == self._compared or member.resolution is None:
            return math.inf
        self._compared = key
        try:
            samples, hybrid = await self._sample_tokens(member.resolution.instance)
            verdict = await self._with_template_traits(judge_tokens(samples), member.resolution.instance)
        except (EngineError, OSError) as error:
            log.debug("%s: token ids were not compared: %s", member.id, error)
            self._compared = None
            self._settle()
            return 5 * self._limits.interval_seconds
        if verdict.differs_on is not None:
            # The engine may have just come back as another release, with another dialect.
            await self._discover()
        if self._comparison_key() != key:
            self._compared = None
            return MIN_REPEAT_SECONDS
        if (verdict, hybrid) != (member.tokens, member.hybrid_model):
            member.tokens, member.hybrid_model = verdict, hybrid
            self._membership.changed()
        if not member.settled:
            await self._host.before_settling(member)
        self._settle()
        return math.inf

    async def _sample_tokens(self, instance: Instance) -> tuple[list[Sample], bool]:
        samples, hybrid = [], False
        for route, body in probe_requests(instance.model):
            request = Tokenize(0, instance.model, as_tokenized(instance.dialect), route, json.dumps(body).encode())
            local = await self._host.tokenize(request)
            question = tokenize_body(route, {**body, "model": _served_name(instance)}, instance.dialect)
            theirs = None if question is None else await self._client.tokenize(question)
            samples.append(Sample(route, local.token_ids, theirs, local.error))
            hybrid |= local.hybrid
        return samples, hybrid

    async def _with_template_traits(self, verdict: TokenVerdict, instance: Instance) -> TokenVerdict:
        """Messages and responses must be made into chats before /tokenize, in a way that depends on the template."""
        if verdict.source != "engine":
            return verdict
        ids = {}
        for name, chat in trait_requests(_served_name(instance)).items():
            question = tokenize_body("chat", chat, instance.dialect)
            ids[name] = None if question is None else await self._client.tokenize(question)
        return verdict._replace(dialect_suffix=verdict.dialect_suffix + traits_label(ids, instance.dialect))

    def _breaker_is_open(self) -> bool:
        return bool(self.member.breaker.due(math.inf))

    async def _probe_breaker(self) -> float:
        member = self.member
        for rank in member.breaker.due(time.monotonic()):
            passed = await self._answers_a_request(rank)
            member.breaker.probed(rank, passed, time.monotonic(), self._limits)
            if passed:
                self._membership.changed()
        return min(self._limits.breaker_seconds / 4, 1.0) if self._breaker_is_open() else math.inf

    async def _answers_a_request(self, rank: int | None) -> bool:
        instance = self.member.published()
        if instance is None or self.member.liveness.state != "up" or self.member.liveness.failures:
            return False
        if instance.role != "mixed":
            # Half a hand-off cannot be tried alone, so the next real request is the trial.
            return True
        pins = [one.pin for one in instance.ranks if one.dp_rank == rank and len(instance.ranks) > 1]
        try:
            await self._client.try_completion(_served_name(instance), instance.profile, pins[0] if pins else None)
        except EngineError as error:
            log.debug("%s stays out of service: %s", instance.id, error)
            return False
        return True


def _served_name(instance: Instance) -> str:
    names = instance.served_names
    return names[0] if names and instance.model not in names else instance.model
