"""Which settings can change while the coordinator runs."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from coordinator.config.checks import exposure_problems
from coordinator.config.document import Node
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
    if wanted.picker != at_start.picker:
        deferred.append("picker")
    config = replace(config, picker=running.picker)
    # The file may drop the key and move to loopback, of which only the first would take effect.
    for problem in exposure_problems(config):
        raise ConfigError(problem.describe("until a restart"))
    if fault := lost_key_fault(keys_set(running), config):
        raise ConfigError(fault)
    has_random_key = at_start.admin.api_key and not at_start.conductor.port
    if wanted.admin.api_key != at_start.admin.api_key and admin_key_guards_conductor(at_start) and not has_random_key:
        deferred.append("admin.api_key on the conductor's port")
    return Reload(config, deferred)


def admin_key_guards_conductor(config: Config) -> bool:
    """Whether we run a conductor for which the settings name no key, and do not ask that it be open either."""
    conductor = config.conductor
    return not (conductor.urls or conductor.api_key or conductor.allow_unauthenticated)


def refuse_lost_fleet(running: Config, new: Config, document: Node) -> None:
    """A file that was cut short must not drain every instance. One that means to says so with an empty list."""
    models = _list_at(document, "models")
    if running.models and models is None:
        raise ConfigError("models is gone, which would drain the whole fleet; put it back, or write models: []")
    if not models or any(model.kubernetes for model in new.models):
        return
    had_instances = any(model.instances for model in running.models)
    if had_instances and all(_list_at(model, "instances") is None for model in models):
        raise ConfigError("every model's instances are gone, and would drain; put them back, or write instances: []")


def _list_at(section: Node, key: str) -> list[Node] | None:
    node = section.value.get(key) if isinstance(section.value, dict) else None
    return node.value if node is not None and isinstance(node.value, list) else None


def keys_set(config: Config) -> list[str]:
    """The settings that now put a key on a port."""
    return [name for name, keys in (("api_keys", config.api_keys), ("admin.api_key", config.admin.api_key)) if keys]


def lost_key_fault(keys_before: Collection[str], new: Config) -> str | None:
    """A file that was cut short, or rendered without its secrets, must not open a port."""
    for key, section in (("api_keys", "listen"), ("admin.api_key", "admin")):
        if key in keys_before and key not in keys_set(new) and not getattr(new, section).allow_unauthenticated:
            return (
                f"{key} is gone, which would leave the port open with no key; "
                f"put it back, or set {section}.allow_unauthenticated: true"
            )
    return None
