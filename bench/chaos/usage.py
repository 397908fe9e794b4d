"""What each team's completed requests used, to be held against the coordinator's usage counters."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

ASKING, SILENT, LEAVING = "asking", "silent", "leaving"
"""The teams whose replies carry usage, whose streams ask for none, and whose clients leave early."""


def api_keys(clients: int) -> list[dict[str, Any]]:
    """The limit on open requests is out of reach, unless ended requests go on being counted."""
    limits = {"max_open_requests": 4 * clients, "tokens_per_minute": 10**9}
    return [{"name": team, "key": team, **limits} for team in (ASKING, SILENT, LEAVING)]


def key_of(team: str) -> dict[str, str]:
    return {"x-api-key": team}


class UsageBook:
    """A killed engine takes its own counters with it, so the engines' counts are added up reply by reply."""

    def __init__(self) -> None:
        self.tokens: Counter[tuple[str, str]] = Counter()
        """By team and kind."""

    def add(self, team: str, prompt_tokens: int, output_tokens: int, usage: Mapping[str, Any]) -> None:
        self.tokens[team, "prompt"] += prompt_tokens
        self.tokens[team, "output"] += output_tokens
        if team == ASKING:
            self.tokens[team, "cached"] += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def differences(self, counted: Mapping[tuple[str, str], float], disaggregated: bool) -> list[str]:
        """A pair's reply has the decode half's cached count, which includes all that it was handed."""
        return [
            f"the {kind} tokens of team {team}: the engines' count is {tokens}, ours {counted.get((team, kind), 0):g}"
            for (team, kind), tokens in self.tokens.items()
            if counted.get((team, kind), 0) != tokens and not (disaggregated and kind == "cached")
        ]
