"""Builds what front ends and conductors are told from the members, and describes how it changed."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from coordinator.config.errors import quoted
from coordinator.config.schema import Config, ModelConfig
from coordinator.core.fleet import EngineAccess, Instance, Rank
from coordinator.fleet.member import Member
from engine_adapters.discovery.addresses import Endpoint, machine_of


@dataclass(frozen=True)
class FleetView:
    """The fleet at one moment, as front ends and conductors are told it."""

    models: dict[str, ModelConfig] = field(default_factory=dict)
    instances: dict[str, Instance] = field(default_factory=dict)
    access: dict[str, EngineAccess] = field(default_factory=dict)
    warnings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By member, also for those that are not among the instances yet."""
    asleep: set[str] = field(default_factory=set)
    """The instances that count as down only because they sleep."""


def build_view(config: Config, members: Collection[Member]) -> FleetView:
    view = FleetView(_models(config, members))
    claims = Counter(
        _socket(rank)
        for member in members
        if member.resolution and not (member.resolution.guessed_events and member.state == "down")
        for rank in member.resolution.instance.ranks
    )
    for member in members:
        warnings = list(
            member.resolution.warnings if member.resolution else member.facts.warnings if member.facts else ()
        )
        if (instance := member.published()) and member.resolution:
            # A wrong guess would credit this instance with its neighbour's cache.
            own_claims = member.state != "down"
            sockets = filter(None, map(_socket, instance.ranks)) if member.resolution.guessed_events else ()
            if any(claims[socket] > own_claims for socket in sockets):
                instance = replace(instance, ranks=tuple(replace(rank, events=None) for rank in instance.ranks))
                warnings.append("the conventional event ports may be another instance's; set kv_events.endpoint")
            view.instances[member.id] = instance
            settings = member.wanted.instance
            view.access[member.id] = EngineAccess(settings.api_key, settings.ca_file)
        if member.state == "sleeping":
            view.asleep.add(member.id)
        if member.serves_another_model:
            warnings.append(
                f"it now serves {quoted(member.served_names[0])}, not {quoted(member.accepted_names[0])}, so it takes "
                f"no requests for {member.model}; if that is the same model, POST /instances/{member.id}/uncordon"
            )
        if member.tokens.warning:
            warnings.append(member.tokens.warning)
        view.warnings[member.id] = tuple(warnings)
    return view


def _socket(rank: Rank) -> tuple[str, int] | None:
    endpoint = Endpoint.parse(rank.events.endpoint) if rank.events else None
    return (machine_of(endpoint.host), endpoint.port) if endpoint else None


def _models(config: Config, members: Collection[Member]) -> dict[str, ModelConfig]:
    models = {model.name: replace(model, instances=()) for model in config.models if model.name}
    unnamed = [model for model in config.models if model.name is None]
    fallback = unnamed[0] if len(unnamed) == 1 else ModelConfig()
    # An engine that is up knows better than one that has gone which tokenizer the model has now.
    for member in sorted(members, key=lambda member: member.state == "down"):
        if (name := member.model) is None:
            continue
        if name not in models:
            models[name] = replace(member.wanted.settings or fallback, name=name, instances=())
        if models[name].tokenizer is None and member.facts:
            models[name] = replace(models[name], tokenizer=member.facts.tokenizer)
    return models


def describe_changes(old: FleetView, new: FleetView) -> Iterator[tuple[int, str]]:
    """Log lines with their levels."""
    for name, instance in new.instances.items():
        before = old.instances.get(name)
        if before is None or _summary(before) != _summary(instance):
            yield logging.INFO, f"{name} {'joined' if before is None else 'changed'}: {_summary(instance)}"
        if instance.traffic_share != (before.traffic_share if before else None):
            share = instance.traffic_share
            part = "its usual part" if share is None else f"{100 * share:g}%"
            yield logging.INFO, f"{name} takes {part} of the new conversations"
        if instance.drain_ends != (before.drain_ends if before else None):
            yield logging.INFO, f"{name} {'is draining gradually' if instance.drain_ends else 'no longer drains'}"
        if before is None:
            continue
        was, now = ("sleeping" if name in view.asleep else view.instances[name].state for view in (old, new))
        if was != now:
            yield logging.WARNING if now in ("down", "tripped") else logging.INFO, f"{name} is {now}"
        if before.started != instance.started:
            yield logging.INFO, f"{name} has restarted"
        was_out, is_out = ({rank.dp_rank for rank in one.ranks if not rank.available} for one in (before, instance))
        for rank in sorted(is_out - was_out):
            yield logging.WARNING, f"{name} rank {rank} is out of service: its requests keep failing"
        for rank in sorted(was_out - is_out):
            yield logging.INFO, f"{name} rank {rank} is back in service"
    for name, warnings in new.warnings.items():
        for warning in warnings:
            if warning not in old.warnings.get(name, ()):
                yield logging.WARNING, f"{name}: {warning}"
    for name in old.warnings.keys() - new.warnings.keys():
        yield logging.INFO, f"{name} was removed"


def _summary(instance: Instance) -> str:
    events = instance.ranks[0].events
    return (
        f"model {instance.model}, {instance.engine} {instance.version or '(version unknown)'}, role {instance.role}, "
        f"dp_size {len(instance.ranks)}, block_size {instance.block_size}, "
        + (f"events from {events.endpoint}" if events else "no events")
    )
