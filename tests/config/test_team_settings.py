import pytest

from coordinator.config.errors import ConfigError
from coordinator.config.teams import teams_of
from tests.config.test_slips import load

HEADER = "listen: {team_header: x-team}\n"


def test_a_second_key_takes_its_teams_settings():
    config = load("api_keys: [{name: a, key: k, cache_salt: s, requests_per_second: 2}, {name: a, key: l, burst: 9}]")
    (team,) = teams_of(config.api_keys).values()
    assert (team.cache_salt, team.requests_per_second, team.burst) == ("s", 2, 9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api_keys: [{name: a, key: k, share: 2}, {name: a, key: l, share: 3}]", r"\[0\].share: another key of"),
        ("api_keys: [{name: a}]", 'missing key "key"'),
        ("api_keys: [{name: a, key: k, models: []}]", "would allow no model"),
        ("api_keys: [{name: a, key: k, tokens_per_minute: 0}]", "at least 1"),
        ("api_keys: [{name: a, key: k, gateway: true}]", "without listen.team_header"),
        (HEADER + "api_keys: [{name: a, key: k}]", "no key may name a team"),
        (HEADER + "api_keys: [{name: a, gateway: true}]", "any client could name any team"),
        ("listen: {team_header: 'x team'}", "not a header's name"),
        ("listen: {team_header: Authorization}", "holds a secret"),
    ],
)
def test_slips_are_named(text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)
