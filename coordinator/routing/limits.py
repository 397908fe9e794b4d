"""Holds each team to its tokens a minute and its open requests, over all the front ends that share a conductor."""

import contextlib
import itertools
import math
import time
from typing import NamedTuple

from coordinator.config.schema import ClientKey
from coordinator.core.allowances import Allowances, Claim, Verdict
from coordinator.core.errors import LONGEST_WAIT_SECONDS, RoutingError
from coordinator.ipc.channel import Channel
from coordinator.ipc.conductor import Admit, Admitted, HeldClaims, Settle
from coordinator.routing.conductor_links import SILENCE_SECONDS, ConductorLinks

_HERE = "here"
"""The one holder of a front end's own account."""


class Admission(NamedTuple):
    """A request that is within its team's limits. It must be given to `settle`."""

    ticket: int
    headers: dict[str, str]


class TeamLimits:
    """Asks the conductor to admit each request. While none answers, it applies the whole of each limit by itself."""

    def __init__(self, links: ConductorLinks) -> None:
        self._links = links
        self._channel: Channel | None = None
        """The conductor that knows of our claims."""
        self._own = Allowances()
        self._tickets = itertools.count(1)
        links.on_chosen = self._follow_conductor

    async def admit(self, key: ClientKey, tokens: int, requests: int) -> Admission:
        """Raises RoutingError."""
        claim = Claim(key.name, key.tokens_per_minute, key.max_open_requests, tokens, requests)
        ticket = next(self._tickets)
        verdict = await self._ask(ticket, claim)
        if verdict is None:
            verdict = self._own.take(_HERE, ticket, claim, time.monotonic())
            if verdict.over is None and self._channel is not None:
                self._channel.send(HeldClaims({ticket: claim}, self._own.spending(time.monotonic())))
        if verdict.over is not None:
            raise _refusal(claim, verdict)
        return Admission(ticket, _headers(claim, verdict))

    def settle(self, admission: Admission, tokens: int) -> None:
        """`tokens` is the request's whole usage, prompt and output."""
        self._own.settle(_HERE, admission.ticket, tokens, time.monotonic())
        if self._channel is not None:
            self._channel.send(Settle(admission.ticket, tokens))

    def _follow_conductor(self) -> None:
        """Tells a conductor that has taken over what is open and spent."""
        channel = self._links.channel if self._links.admits_claims else None
        if channel is self._channel:
            return
        held = self._own.held_by(_HERE)
        if self._channel is not None:
            for ticket, claim in held.items():
                self._channel.send(Settle(ticket, claim.tokens))
        self._channel = channel
        spending = self._own.spending(time.monotonic())
        if channel is not None and (held or spending):
            channel.send(HeldClaims(held, spending))

    async def _ask(self, ticket: int, claim: Claim) -> Verdict | None:
        """None if no conductor is in charge of the answer."""
        if (channel := self._channel) is None:
            return None
        verdict = None
        try:
            with contextlib.suppress(OSError):
                answer = await channel.call(Admit(0, ticket, claim), Admitted, 2 * SILENCE_SECONDS)
                verdict = answer.verdict if channel is self._channel else None
        finally:
            if verdict is None:
                channel.send(Settle(ticket, 0))
        if verdict is not None:
            now = time.monotonic()
            self._own.set_spent(claim.team, claim.tokens_per_minute, verdict.spent_tokens, now)
            if verdict.over is None:
                self._own.hold(_HERE, ticket, claim, now)
        return verdict


def limit_headers(unit: str, limit: float, remaining: float, reset_seconds: float | None) -> dict[str, str]:
    """As OpenAI's API gives them. `reset_seconds` is the time until all of the limit is available again."""
    headers = {
        f"x-ratelimit-limit-{unit}": f"{limit:.0f}",
        f"x-ratelimit-remaining-{unit}": str(max(int(remaining), 0)),
    }
    if reset_seconds is not None:
        headers[f"x-ratelimit-reset-{unit}"] = f"{math.ceil(min(reset_seconds, LONGEST_WAIT_SECONDS))}s"
    return headers


def _headers(claim: Claim, verdict: Verdict) -> dict[str, str]:
    headers: dict[str, str] = {}
    if (limit := claim.tokens_per_minute) is not None:
        headers |= limit_headers("tokens", limit, limit - verdict.spent_tokens, verdict.spent_tokens * 60 / limit)
    if (limit := claim.max_open_requests) is not None:
        headers |= limit_headers("requests", limit, limit - verdict.open_requests, None)
    return headers


def _refusal(claim: Claim, verdict: Verdict) -> RoutingError:
    team, most_open, most_tokens = f"team {claim.team!r}", claim.max_open_requests, claim.tokens_per_minute
    if most_open is not None and claim.requests > most_open:
        message = f"{team} may have {most_open} requests open, and this batch counts as {claim.requests}; split it"
        error = RoutingError("too_many_open_requests", message)
    elif most_tokens is not None and claim.tokens > most_tokens:
        message = f"{team} may use {most_tokens} tokens a minute, and this request alone has {claim.tokens}"
        error = RoutingError("token_limit_exceeded", message)
    elif most_tokens is not None and verdict.over == "tokens":
        seconds = (verdict.spent_tokens + claim.tokens - most_tokens) * 60 / most_tokens
        message = f"{team} may use {most_tokens} tokens a minute; there is room for this request in {seconds:.1f} s"
        error = RoutingError("token_limit_exceeded", message, seconds)
    else:
        message = f"{team} may have {most_open} requests open, and has {verdict.open_requests}"
        error = RoutingError("too_many_open_requests", message, retry_after_seconds=1)
    error.headers = _headers(claim, verdict)
    return error
