"""Which settings can change while the coordinator runs."""

from typing import NamedTuple

from msgspec.structs import replace

from coordinator.config.checks import exposure_problems
from coordinator.config.errors import ConfigError
from coordinator.config.schema import Conductor, Config, Telemetry

NEEDS_RESTART: dict[str, tuple[str, ...]] = {
    "listen": ("host", "port", "processes", "tls", "callback_host", "callback_port"),
    "admin": ("host", "port", "tls"),
    "conductor": Conductor.__struct_fields__,
    "telemetry": Telemetry.__struct_fields__,
}


class Reload(NamedTuple):
    """The settings to run with after a reload."""

    config: Config
    deferred: list[str]
    """Settings that changed in the file, but keep their old value until a restart."""


def plan_reload(at_start: Config, running: Config, wanted: Config) -> Reload:
    """`running` differs from `at_start` where a port of 0 has become a real one. Raises ConfigError."""
    deferred, config = [], wanted
    for name, keys in NEEDS_RESTART.items():
        first, live, new = (getattr(one, name) for one in (at_start, running, wanted))
        deferred += [f"{name}.{key}" for key in keys if getattr(first, key) != getattr(new, key)]
        config = replace(config, **{name: replace(new, **{key: getattr(live, key) for key in keys})})
    # The file may drop the key and move to loopback, of which only the first would take effect.
    for problem in exposure_problems(config):
        raise ConfigError(problem.describe("until a restart"))
    return Reload(config, deferred)
