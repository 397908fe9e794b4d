"""What each team has left of its tokens a minute and its open requests.

The conductor keeps one account for all front ends. Each front end keeps another, for when no conductor answers.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

MAX_IDLE_TEAMS = 10_000
"""Beyond this many teams, those that have been idle the longest are forgotten."""


class Claim(Struct, frozen=True, array_like=True):
    """What one request takes of its team's allowance, with the team's limits. None is no limit."""

    team: str
    tokens_per_minute: int | None
    max_open_requests: int | None
    tokens: int
    """Its prompts' tokens. The output is charged when it ends."""
    requests: int = 1
    """A batch takes one for each of its prompts."""


class Verdict(Struct, frozen=True, array_like=True):
    """The answer to a claim, and the team's account after it."""

    over: Literal["tokens", "open_requests"] | None
    spent_tokens: float
    """Charged and not yet refilled. It is above the limit while the team is in debt."""
    open_requests: int


@dataclass(slots=True)
class _Account:
    updated: float
    tokens_per_minute: int | None = None
    spent_tokens: float = 0.0
    open_requests: int = 0

    def spend(self, tokens: float, now: float) -> None:
        if self.tokens_per_minute is None:
            self.spent_tokens = 0.0
        else:
            refilled = max(self.spent_tokens - (now - self.updated) * self.tokens_per_minute / 60, 0.0)
            self.spent_tokens = max(refilled + tokens, 0.0)
        self.updated = now


class Allowances:
    """Admits claims within their teams' limits. It keeps what was spent, so a changed limit refills nothing."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        """The one that was used last comes last."""
        self._held: dict[Hashable, dict[int, Claim]] = {}
        """By holder and ticket."""

    def take(self, holder: Hashable, ticket: int, claim: Claim, now: float) -> Verdict:
        """A claim that is refused changes nothing. One that is admitted is held until it is settled."""
        account = self._account(claim.team, claim.tokens_per_minute, now)
        over: Literal["tokens", "open_requests"] | None = None
        if claim.max_open_requests is not None and account.open_requests + claim.requests > claim.max_open_requests:
            over = "open_requests"
        elif claim.tokens_per_minute is not None and account.spent_tokens + claim.tokens > claim.tokens_per_minute:
            over = "tokens"
        else:
            self.hold(holder, ticket, claim, now)
            account.spend(claim.tokens, now)
        return Verdict(over, account.spent_tokens, account.open_requests)

    def hold(self, holder: Hashable, ticket: int, claim: Claim, now: float) -> None:
        """For a claim that another account has admitted and charged. Repeating it changes nothing."""
        held = self._held.setdefault(holder, {})
        if ticket not in held:
            held[ticket] = claim
            self._account(claim.team, claim.tokens_per_minute, now).open_requests += claim.requests

    def settle(self, holder: Hashable, ticket: int, tokens: int, now: float) -> None:
        """Charges `tokens` in place of the claim's own. Unknown tickets are ignored."""
        if (claim := self._held.get(holder, {}).pop(ticket, None)) is not None:
            account = self._accounts[claim.team]
            account.open_requests -= claim.requests
            account.spend(tokens - claim.tokens, now)

    def drop(self, holder: Hashable) -> None:
        """Ends all of a holder's claims. Their prompts stay charged."""
        for claim in self._held.pop(holder, {}).values():
            self._accounts[claim.team].open_requests -= claim.requests

    def held_by(self, holder: Hashable) -> dict[int, Claim]:
        return self._held.get(holder, {})

    def spending(self, now: float) -> dict[str, tuple[int, float]]:
        """By team, its tokens a minute and what it has spent of them."""
        for account in self._accounts.values():
            account.spend(0, now)
        return {
            team: (account.tokens_per_minute, account.spent_tokens)
            for team, account in self._accounts.items()
            if account.tokens_per_minute is not None and account.spent_tokens
        }

    def set_spent(self, team: str, tokens_per_minute: int | None, tokens: float, now: float) -> None:
        self._account(team, tokens_per_minute, now).spent_tokens = tokens

    def raise_spent(self, team: str, tokens_per_minute: int, tokens: float, now: float) -> None:
        account = self._account(team, tokens_per_minute, now)
        account.spent_tokens = max(account.spent_tokens, tokens)

    def _account(self, team: str, tokens_per_minute: int | None, now: float) -> _Account:
        accounts = self._accounts
        if (account := accounts.pop(team, None)) is None:
            account = _Account(now)
            if len(accounts) >= MAX_IDLE_TEAMS:
                accounts.pop(next((name for name, each in accounts.items() if not each.open_requests), team), None)
        accounts[team] = account
        account.spend(0, now)
        account.tokens_per_minute = tokens_per_minute
        return account
