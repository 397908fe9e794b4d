"""The entries of `api_keys` that have one name are one team, with one set of settings."""

from collections.abc import Iterable, Iterator

from msgspec.structs import fields, replace

from coordinator.config.errors import Problem, quoted, suggestion
from coordinator.config.schema import ClientKey, Config

UNLISTED = "*"
"""The name of the entry whose settings hold for each team that a gateway names and the file does not."""

_DEFAULTS = {field.name: field.default for field in fields(ClientKey) if field.name not in ("name", "key")}


def teams_of(entries: Iterable[ClientKey]) -> dict[str, ClientKey]:
    """By name. A setting in any of a team's entries holds for all, so that a new key needs only the name."""
    teams: dict[str, ClientKey] = {}
    for entry in entries:
        teams[entry.name] = replace(teams.get(entry.name, entry), **_given(entry))
    return teams


def team_problems(config: Config) -> Iterator[Problem]:
    entries, teams = config.api_keys, teams_of(config.api_keys)
    for index, entry in enumerate(entries):
        path, team = ("api_keys", index), teams[entry.name]
        for setting, value in _given(entry).items():
            if value != getattr(team, setting):
                message = f"another key of {quoted(entry.name)} has another value; keys with one name are one team"
                yield Problem((*path, setting), message)
        if entry.burst and not team.requests_per_second:
            yield Problem((*path, "burst"), "has no effect without requests_per_second")
        if entry.models == ():
            yield Problem((*path, "models"), "would allow no model; name some, or leave it out to allow all")
        yield from _unknown_models(config, entry, index)
    yield from _gateway_problems(config, teams)


def _given(entry: ClientKey) -> dict[str, object]:
    return {name: value for name, default in _DEFAULTS.items() if (value := getattr(entry, name)) != default}


def _unknown_models(config: Config, entry: ClientKey, index: int) -> Iterator[Problem]:
    names = [model.name for model in config.models if model.name]
    for position, name in enumerate(entry.models or ()):
        if names and len(names) == len(config.models) and name not in names:
            message = f"{quoted(name)} is no model's name, so it can only be an adapter; {suggestion(name, names)}"
            yield Problem(("api_keys", index, "models", position), message, fatal=False)


def _gateway_problems(config: Config, teams: dict[str, ClientKey]) -> Iterator[Problem]:
    entries, header, where = config.api_keys, config.listen.team_header, ("listen", "team_header")
    for index, entry in enumerate(entries if header is None else ()):
        if entry.key is None:
            yield Problem(("api_keys", index), 'missing key "key"')
        elif entry.gateway:
            yield Problem(("api_keys", index, "gateway"), "has no effect without listen.team_header")
    if header is None:
        return
    if not (header.isascii() and header.replace("-", "").replace("_", "").isalnum()):
        yield Problem(where, f"{quoted(header)} is not a header's name; write it like x-team")
    elif header.lower() in ("authorization", "x-api-key", "cookie"):
        yield Problem(where, "this header holds a secret, and a team's name goes into logs and metrics")
    if any(entry.key for entry in entries):
        if not any(entry.key and teams[entry.name].gateway for entry in entries):
            yield Problem(where, "no key may name a team; set gateway: true on the gateway's entry in api_keys")
    elif entries and not config.listen.allow_unauthenticated:
        advice = "give the gateway a key with gateway: true, or set listen.allow_unauthenticated: true"
        yield Problem(where, f"no entry of api_keys has a key, so any client could name any team; {advice}")
