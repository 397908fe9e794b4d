"""Plays each scenario on two fleets side by side, one with a key for each team and one with none."""

import argparse
import asyncio
import statistics
import sys
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from bench.teams.fleet import MAX_RUNNING, RANKS, prefill_seconds, serving
from bench.teams.traffic import Reply, Requests, Team, conversations, play, unseen

PLACES = RANKS * MAX_RUNNING
FLOOD_PROMPT_TOKENS = 200
LIGHT = Team("light", 1, unseen(280, 1, 1), mean_pause_seconds=0.3)
SHARES_TOLERANCE = 0.1
LEAST_RATIO = 0.95


class Row(NamedTuple):
    """One measure on both fleets, and whether the fleet with keys meets its target."""

    measure: str
    with_keys: float
    without_keys: float
    target: str = ""
    met: bool = True

    def __str__(self) -> str:
        verdict = "" if self.met else ", **missed**"
        return f"| {self.measure} | {self.with_keys:.2f} | {self.without_keys:.2f} | {self.target}{verdict} |"


class Scenarios:
    """Each gives its rows of the table."""

    def __init__(self, urls: Sequence[str], scale: float) -> None:
        self._urls = urls
        self._scale = scale

    async def floods(self) -> AsyncIterator[Row]:
        alone, alone_without = map(_light_median, await self._play("alone", [LIGHT], 2, 5))
        yield Row("A light team's median seconds to first token, alone", alone, alone_without)

        flood = Team("flood", 12 * RANKS, unseen(FLOOD_PROMPT_TOKENS, 1, 1))
        ours, without = map(_light_median, await self._play("prefill", [flood, LIGHT], 3, 20))
        bound = alone + prefill_seconds(FLOOD_PROMPT_TOKENS)
        yield Row("Beside a flood of prefill", ours, without, f"{bound:.2f}: alone plus one prefill", ours <= bound)

        flood, seconds = Team("flood", 3 * PLACES, unseen(32, 200, 600)), 25
        replies = await self._play("replies", [flood, LIGHT], 25, seconds)
        ours, without = map(_light_median, replies)
        bound = alone + self._scale * seconds / max(sum(reply.team == "flood" for reply in replies[0]), 1)
        target = f"{bound:.2f}: alone plus the time from one reply's end to the next"
        yield Row("Beside a flood of long replies", ours, without, target, ours <= bound)

    async def shares(self) -> AsyncIterator[Row]:
        kinds: list[tuple[str, int, Requests]] = [
            ("conversations", 10 * RANKS, conversations),
            ("long replies", 2 * PLACES, unseen(32, 40, 120)),
        ]
        for kind, clients, requests in kinds:
            seconds = 25
            both = await self._play(kind, [Team(name, clients, requests) for name in ("three", "one")], 8, seconds)
            ours, without = (_work(replies, "three") / _work(replies, "one") for replies in both)
            met = abs(ours / 3 - 1) <= SHARES_TOLERANCE
            yield Row(f"Shares of 3 and 1, {kind}: the ratio of their work", ours, without, "2.7 to 3.3", met)
            yield _no_worse("Replies a second", *(len(replies) / seconds / self._scale for replies in both))
            if requests is conversations:
                yield _no_worse("Cached share", *map(_cached_share, both))

    async def _play(self, name: str, teams: Sequence[Team], warm_up: float, seconds: float) -> list[list[Reply]]:
        times = self._scale * warm_up, self._scale * seconds
        return await asyncio.gather(*(play(url, teams, name, *times) for url in self._urls))


def _light_median(replies: list[Reply]) -> float:
    return statistics.median(
        [reply.first_token_seconds for reply in replies if reply.team == "light"] or [float("inf")]
    )


def _work(replies: list[Reply], team: str) -> float:
    return sum(reply.work_seconds for reply in replies if reply.team == team) or float("nan")


def _cached_share(replies: list[Reply]) -> float:
    return sum(reply.cached_tokens for reply in replies) / max(sum(reply.prompt_tokens for reply in replies), 1)


def _no_worse(measure: str, ours: float, without: float) -> Row:
    return Row(measure, ours, without, f"{LEAST_RATIO * without:.2f} or more", ours >= LEAST_RATIO * without)


async def _run(scenarios: Scenarios, names: Sequence[str]) -> bool:
    print("| Measure | With keys | With no keys | Target |\n|---|--:|--:|---|")
    met = True
    for name in names:
        async for row in getattr(scenarios, name)():
            print(row, flush=True)
            met &= row.met
    return met


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.teams", description=__doc__)
    parser.add_argument("--only", choices=["floods", "shares"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies how long each scenario runs")
    arguments = parser.parse_args()
    with serving(with_keys=True) as with_keys, serving(with_keys=False) as without_keys:
        scenarios = Scenarios([with_keys, without_keys], arguments.scale)
        met = asyncio.run(_run(scenarios, [arguments.only] if arguments.only else ["floods", "shares"]))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
