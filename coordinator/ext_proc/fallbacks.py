"""The instances that a gateway may try if it cannot reach the chosen one. No sockets and no clock."""

from collections.abc import Callable, Iterator
from itertools import chain
from urllib.parse import urlsplit

from coordinator.core.fitness import why_unfit
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Placement, PlacementRequest
from coordinator.routing.catalog import Catalog
from coordinator.routing.request import RouteRequest


def fallback_ranks(
    catalog: Catalog,
    request: RouteRequest,
    wanted: PlacementRequest,
    placement: Placement,
    api_key_of: Callable[[Instance], str | None],
    turn: int,
) -> Iterator[RankId]:
    """One rank of each, the scheduler's runners-up first. The others follow in an order that changes with `turn`.

    The gateway sends them the very bytes that it was given for the chosen instance, with that rank's pin and that
    instance's key. So only instances that would have been sent the same can stand in.
    """
    if wanted.only_instance is not None:
        return
    chosen, pin = catalog.instances[placement.rank[0]], catalog.pins[placement.rank]
    peers = catalog.by_model[chosen.model]
    start = turn % len(peers)
    runners_up = (catalog.instances.get(each.instance) for each in placement.candidates)
    sent, seen = (_what_is_sent(request, chosen), api_key_of(chosen)), {chosen.id}
    for other in chain(filter(None, runners_up), peers[start:], peers[:start]):
        if other.id in seen:
            continue
        seen.add(other.id)
        if _could_serve(other, chosen, wanted) and (_what_is_sent(request, other), api_key_of(other)) == sent:
            reached = (rank for rank in other.ranks if rank.pin == pin or len(other.ranks) == 1)
            yield from ((other.id, rank.dp_rank) for rank in reached if rank.available)


def _could_serve(other: Instance, chosen: Instance, wanted: PlacementRequest) -> bool:
    if other.state != "serving" or other.role != chosen.role or why_unfit(other, wanted):
        return False
    if other.traffic_share is not None or other.drain_ends is not None:
        # A canary takes no more than its share, and a draining instance nothing new.
        return False
    if wanted.adapter in chosen.adapters and wanted.adapter not in other.adapters:
        return False
    tokens = wanted.prompt_tokens + (wanted.max_output_tokens or 1)
    return tokens <= (other.max_model_len or tokens) and (wanted.among is None or other.id in wanted.among)


def _what_is_sent(request: RouteRequest, instance: Instance) -> object:
    profile, route = instance.profile, request.route
    pinned_by = route in profile.header_pinned or (route in profile.body_pinned and profile.pin_field)
    url = urlsplit(instance.url)
    return url.scheme, url.path, request.edits_for(instance), len(instance.ranks) > 1 and pinned_by
