"""Whether an instance would serve a request as it was meant. Engines ignore fields that they do not know."""

from coordinator.core.fleet import Instance
from coordinator.core.placement import PlacementRequest


def why_unfit(instance: Instance, request: PlacementRequest) -> str | None:
    """In words for the client, to follow the engine's name; None if the instance is fit.

    Of the request it reads only the route, the adapter, `handoff`, `only_instance` and whether there is a salt.
    """
    profile, route = instance.profile, request.route
    if route not in profile.routes:
        return "does not have this route"
    if request.salt is not None and not instance.obeys_salt(route):
        return "ignores cache_salt on this route, so the prompt would be cached where other tenants can hit it"
    if request.adapter is not None and route in profile.ignores_adapter:
        return "ignores adapters on this route, and would run the base model"
    if instance.role == "mixed" or route == "other" or request.only_instance is not None:
        return None
    if route not in profile.split:
        if request.handoff or instance.role == "prefill" or not instance.generates_alone:
            return "cannot split this route between prefill and decode, and the model has no mixed instance"
    elif not request.handoff and (instance.role == "prefill" or not instance.generates_alone):
        return (
            "cannot split between prefill and decode a request with several choices, beams, log probabilities of its "
            "prompt or a previous response, and the model has no mixed instance"
        )
    return None
