"""The fleet, arranged for the questions that a request asks of it."""

from collections.abc import Iterable, Sequence
from typing import Any

from coordinator.config.schema import ModelConfig
from coordinator.core.errors import RoutingError, no_instance
from coordinator.core.fitness import why_unfit
from coordinator.core.fleet import Instance, RankId
from coordinator.core.placement import Placement, PlacementRequest, Reason
from coordinator.routing.aliases import Aliases
from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body


class Catalog:
    """The models and instances that requests can name, looked up by name, rank or dialect."""

    def __init__(self, models: Sequence[ModelConfig] = (), instances: Iterable[Instance] = ()) -> None:
        self.instances = {instance.id: instance for instance in instances}
        self.by_model: dict[str, list[Instance]] = {model.name: [] for model in models if model.name}
        self.aliases = Aliases(models)
        self.pins: dict[RankId, int] = {}
        self.serving_by_dialect: dict[tuple[str, str], Instance] = {}
        """One instance for each (model, dialect)."""
        self.layouts: dict[str, set[tuple[str, int]]] = {}
        self._halves: dict[str, dict[object, Instance]] = {}
        """By model, one prefill or decode instance of each kind."""
        self._names: dict[str, tuple[str, str | None]] = {}
        for instance in self.instances.values():
            self._add(instance)
        self._names |= {model: (model, None) for model in self.by_model}

    def _add(self, instance: Instance) -> None:
        model = instance.model
        self.by_model.setdefault(model, []).append(instance)
        self.pins |= {(instance.id, rank.dp_rank): rank.pin for rank in instance.ranks}
        if instance.state == "serving":
            self.serving_by_dialect[model, instance.dialect] = instance
            self.layouts.setdefault(model, set()).add((instance.dialect, instance.block_size))
        if instance.role != "mixed":
            self._halves.setdefault(model, {})[instance.engine, instance.version, instance.handoff] = instance
        if model in instance.served_names:
            self._names |= dict.fromkeys(instance.served_names, (model, None))
        for adapter in instance.adapters:
            self._names[adapter] = self._names[f"{model}:{adapter}"] = (model, adapter)

    @property
    def is_serving(self) -> bool:
        return bool(self.serving_by_dialect)

    def resolve(self, name: str | None) -> tuple[str, str | None]:
        """The model and the adapter that a request's "model" stands for."""
        if name is not None and name in self._names:
            return self._names[name]
        if name is not None and (model := self.aliases.model_for(name)) is not None:
            return model, None
        if not self.by_model:
            raise no_instance(None)
        known = ", ".join(sorted(self.by_model))
        if name is not None:
            raise RoutingError("model_not_found", f"the model {name[:200]!r} does not exist; these do: {known}")
        if len(self.by_model) > 1:
            raise RoutingError("model_required", f'the request must give "model", one of: {known}')
        return next(iter(self.by_model)), None

    def can_split(self, model: str, api: Api, body: Body) -> bool:
        """Whether the model's prefill and decode instances, if it has any, could share the work of this request."""
        if (halves := self._halves.get(model)) is None:
            return True
        if not api.can_split(body):
            return False
        batch = (api.batch_size(body) or 1) > 1
        fitting = [half for half in halves.values() if api.route in half.profile.split]
        return bool(fitting) and all(half.can_split(api.route, batch) for half in fitting)

    def check_needs_no_pairing(self, model: str) -> None:
        """For a front that makes only one call for a request. Raises RoutingError."""
        if model in self._halves and all(each.role != "mixed" for each in self.by_model[model]):
            message = f"model {model!r} has only prefill and decode instances; only the proxy can pair them"
            raise RoutingError("no_instance", message)

    def check_fitness(self, request: PlacementRequest) -> None:
        """A request that none of the model's instances could ever serve is refused, and is no outage to wait out."""
        instances, model = self.by_model.get(request.model), request.model
        if not instances:
            return
        has_decode = False
        if model in self._halves:
            has_decode = any(each.role == "decode" for each in instances)
            instances = _without_lone_halves(instances, request)
        if not all(why_unfit(each, request) for each in instances):
            return
        with_route = [each for each in instances if request.route in each.profile.routes]
        if not with_route:
            engines = ", ".join(sorted({each.engine for each in instances}))
            raise RoutingError("not_found", f"the engine of model {model!r} ({engines}) does not have this route")
        instance = next((each for each in with_route if each.role != "prefill"), with_route[0])
        if instance.role == "prefill" and instance.generates_alone and not has_decode:
            return  # It is the decode instances that are missing.
        engine = f"{instance.engine} {instance.version or ''}".rstrip()
        message = f"the engine of model {model!r} ({engine}) {why_unfit(instance, request)}"
        raise RoutingError("unsupported_request", message)

    def reason_for(self, request: PlacementRequest, placement: Placement) -> Reason:
        """What to tell the client: the scheduler's reason means little where the engine picks the rank."""
        if request.only_instance is not None:
            return "previous_response"
        instance = self.instances.get(placement.rank[0])
        if instance is None or request.route == "other" or instance.can_pin(request.route):
            return placement.reason
        return "unpinned"

    def model_cards(self) -> dict[str, dict[str, Any]]:
        cards = {}
        for model, instances in self.by_model.items():
            length = min((each.max_model_len for each in instances if each.max_model_len), default=None)
            card = {"object": "model", "created": 0, "owned_by": "kv-coordinator", "max_model_len": length}
            cards[model] = {"id": model, **card, "parent": None}
            for adapter in sorted({adapter for each in instances for adapter in each.adapters}):
                cards[adapter] = {"id": adapter, **card, "parent": model}
        return cards


def _without_lone_halves(instances: list[Instance], request: PlacementRequest) -> list[Instance]:
    """A fit prefill or decode instance is of no use to a hand-off if every instance of the other role is unfit."""
    if request.handoff and request.route != "other" and request.only_instance is None:
        for role in ("decode", "prefill"):
            halves = [each for each in instances if each.role == role]
            if halves and all(why_unfit(each, request) for each in halves):
                return [each for each in instances if each.role in (role, "mixed")]
    return instances
