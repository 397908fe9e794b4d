"""The fleet, arranged for the questions that a request asks of it."""

from collections.abc import Iterable
from typing import Any

from coordinator.config.schema import ModelConfig
from coordinator.core.errors import RoutingError, no_instance
from coordinator.core.fleet import Instance, RankId
from engine_adapters.profile import Route


class Catalog:
    """The models and instances that requests can name, looked up by name, rank or dialect."""

    def __init__(self, models: Iterable[ModelConfig] = (), instances: Iterable[Instance] = ()) -> None:
        self.instances = {instance.id: instance for instance in instances}
        self.by_model: dict[str, list[Instance]] = {model.name: [] for model in models if model.name}
        self.pins: dict[RankId, int] = {}
        self.serving_by_dialect: dict[tuple[str, str], Instance] = {}
        """One instance for each (model, dialect)."""
        self.layouts: dict[str, set[tuple[str, int]]] = {}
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
        if not self.by_model:
            raise no_instance(None)
        known = ", ".join(sorted(self.by_model))
        if name is not None:
            raise RoutingError("model_not_found", f"the model {name[:200]!r} does not exist; these do: {known}")
        if len(self.by_model) > 1:
            raise RoutingError("model_required", f'the request must give "model", one of: {known}')
        return next(iter(self.by_model)), None

    def check_route(self, model: str, route: Route) -> None:
        """A route that the model's engines lack is the client's mistake, not an outage to wait out."""
        instances = self.by_model.get(model)
        if instances and not any(route in each.profile.routes for each in instances):
            engines = ", ".join(sorted({each.engine for each in instances}))
            raise RoutingError("not_found", f"the engine of model {model!r} ({engines}) does not have this route")

    def model_cards(self) -> dict[str, dict[str, Any]]:
        cards = {}
        for model, instances in self.by_model.items():
            length = min((each.max_model_len for each in instances if each.max_model_len), default=None)
            card = {"object": "model", "created": 0, "owned_by": "kv-coordinator", "max_model_len": length}
            cards[model] = {"id": model, **card, "parent": None}
            for adapter in sorted({adapter for each in instances for adapter in each.adapters}):
                cards[adapter] = {"id": adapter, **card, "parent": model}
        return cards
