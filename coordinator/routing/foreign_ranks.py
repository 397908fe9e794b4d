"""The ranks that a shared conductor has in service for other replicas, but that this one cannot use."""

from msgspec.structs import replace

from coordinator.core.fleet import RankId
from coordinator.core.placement import PlacementRequest
from coordinator.routing.catalog import Catalog


class ForeignRanks:
    """Keeps our requests off instances that we do not list, or do not have in service."""

    def __init__(self, serving: dict[str, list[RankId]], catalog: Catalog) -> None:
        """`serving` has the conductor's ranks, by model."""
        self.serving = serving
        ours = {rank for rank in catalog.pins if catalog.instances[rank[0]].state == "serving"}
        self._by_model = {model: tuple(rank for rank in ranks if rank not in ours) for model, ranks in serving.items()}

    def avoided_by(self, request: PlacementRequest) -> PlacementRequest:
        foreign = self._by_model.get(request.model)
        if not foreign or request.only_instance is not None:
            return request
        return replace(request, avoid=request.avoid + foreign)
