"""Tells a request's record and the metrics where its prompt departs from a recent one of the same team."""

import asyncio
import contextlib
import time

from coordinator.core.records import Divergence, RequestRecord
from coordinator.routing.prompts import Untokenized
from coordinator.routing.request import RouteRequest
from coordinator.routing.router import RoutingCore
from coordinator.telemetry.metrics import FrontEndMetrics
from coordinator.tokenizer.fingerprints import PromptFingerprints
from coordinator.tokenizer.locate import Origin
from coordinator.tokenizer.prompt import TokenizeError

MOST_LOCATING = 16
MOST_LOCATED_BYTES = 4 << 20
"""Finding the message takes rendering the request again. Past these limits the part stays `unknown`."""
MOST_ORIGINS = 1024


class DivergenceNotes:
    """Compares each placed prompt with recent ones. No request waits for the search for the message that differs."""

    def __init__(self, core: RoutingCore, metrics: FrontEndMetrics) -> None:
        self._core = core
        self._metrics = metrics
        self._fingerprints = PromptFingerprints()
        self._locating: set[asyncio.Task[None]] = set()
        self._origins: dict[int, Origin] = {}
        """By a hash of what stands before the difference. A client that diverges does so in one place, many times."""

    def placed(self, request: RouteRequest, record: RequestRecord) -> None:
        """Call it once for each request, when the record describes its first placement."""
        instance = self._core.catalog.instances.get(record.attempts[0].instance)
        if instance is None or not request.prompts or record.reason == "no_conductor":
            return
        if (prompt := request.prompts.get(instance.dialect)) is None:
            return
        scope = (request.team, request.model, instance.dialect, request.adapter, request.salt)
        found = self._fingerprints.add(scope, prompt, record.predicted_cached_tokens or 0, time.monotonic())
        if found is None:
            return
        if found.lost_tokens > found.other_tokens:
            record.miss_cause = "diverged"
        is_chat = request.api.is_chat
        divergence = Divergence(found.position, None, "unknown" if is_chat else "prompt", found.lost_tokens)
        record.divergence = divergence
        affordable = len(self._locating) < MOST_LOCATING and len(request.body.raw) <= MOST_LOCATED_BYTES
        start = hash((scope, request.route, prompt.packed_range(0, found.position)))
        if origin := self._origins.get(start):
            divergence.message_index, divergence.role = origin
        elif is_chat and instance.token_source == "local" and affordable:
            self._locating.add(task := asyncio.create_task(self._locate(request, instance.dialect, divergence, start)))
            task.add_done_callback(self._locating.discard)
            return
        self._metrics.count_divergence(request.model, request.team, divergence)

    async def _locate(self, request: RouteRequest, dialect: str, divergence: Divergence, start: int) -> None:
        body, prompts = request.body, request.prompts or {}
        with contextlib.suppress(Untokenized, TokenizeError):
            origin = await self._core.prompts.tokenizer(request.model).origin(
                request.route, body.fields, dialect, prompts[dialect], divergence.position, len(body.raw)
            )
            if len(self._origins) >= MOST_ORIGINS:
                self._origins.clear()
            self._origins[start] = origin
            divergence.message_index, divergence.role = origin
        self._metrics.count_divergence(request.model, request.team, divergence)
