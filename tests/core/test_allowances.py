import random

import pytest

from coordinator.core import allowances
from coordinator.core.allowances import Allowances, Claim

LIMIT, MOST_OPEN = 600, 5


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_a_bucket_that_is_refilled_every_second(seed):
    draw, accounts = random.Random(seed), Allowances()
    level, held, verdicts = {"a": LIMIT, "b": LIMIT}, {}, set()
    for now in range(600):
        level = {team: min(tokens + LIMIT // 60, LIMIT) for team, tokens in level.items()}
        holder, action = draw.randrange(3), draw.random()
        if action < 0.6:
            claim = Claim(draw.choice("ab"), LIMIT, MOST_OPEN, draw.randrange(150), draw.choice([1, 1, 3]))
            is_open = sum(each.requests for each in held.values() if each.team == claim.team)
            over = "tokens" if claim.tokens > level[claim.team] else None
            over = "open_requests" if is_open + claim.requests > MOST_OPEN else over
            if over is None:
                held[holder, now] = claim
                level[claim.team] -= claim.tokens
            verdict = accounts.take(holder, now, claim, now)
            assert (verdict.over, verdict.spent_tokens) == (over, LIMIT - level[claim.team])
            verdicts.add(over)
        elif action < 0.62:
            accounts.drop(holder)
            held = {key: claim for key, claim in held.items() if key[0] != holder}
        elif held:
            claim, used = held.pop(key := draw.choice(list(held))), draw.randrange(300)
            level[claim.team] = min(level[claim.team] + claim.tokens - used, LIMIT)
            for _ in range(2):
                accounts.settle(*key, used, now)
    assert verdicts == {None, "tokens", "open_requests"}


def test_idle_teams_are_forgotten_before_those_with_open_requests(monkeypatch):
    monkeypatch.setattr(allowances, "MAX_IDLE_TEAMS", 3)
    accounts = Allowances()
    for ticket, team in enumerate("abcdef"):
        accounts.take(0, ticket, Claim(team, LIMIT, 1, 10), 0)
        if team != "a":
            accounts.settle(0, ticket, 10, 0)
    assert set(accounts.spending(0)) == {"a", "e", "f"}
