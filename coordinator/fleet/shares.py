"""Keeps a model's traffic shares from adding up to more than 1, when they come from several sources."""

from collections.abc import Collection, Mapping

from coordinator.config.canaries import shares_fault
from coordinator.fleet.member import Member


class BadShare(ValueError):
    """A `traffic_share` cannot be given, because of those that other instances have."""


def check_shares(members: Collection[Member], model: str | None, changes: Mapping[str, float | None]) -> None:
    """Raises BadShare. `changes` has the new shares of some of the model's instances, by id."""
    if not any(changes.values()):
        return
    models = {member.model for member in members} - {None}
    if model is None and len(models) > 1:
        raise BadShare("the fleet has several models, so an instance with a traffic_share must name its model")
    shares = {
        member.id: member.traffic_share
        for member in members
        if not member.is_leaving and (model is None or member.model in (model, None))
    }
    if fault := shares_fault(shares | dict(changes)):
        raise BadShare(fault)
