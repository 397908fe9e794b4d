"""Learns from engines' refusals what some replicas cannot do, such as call tools, which vLLM does not tell."""

from collections.abc import Sequence

from coordinator.core.fleet import Instance, RankId
from coordinator.routing.request import RouteRequest
from engine_adapters.refusals import Lack

REMEMBER_SECONDS = 60.0
"""After this an instance is tried again, in case it has been restarted with other flags."""
MAX_REMEMBERED = 10_000


class Shortcomings:
    """What each instance has lately refused for lack of a feature."""

    def __init__(self) -> None:
        self._until: dict[tuple[str, Lack, str | None], float] = {}

    def ranks_to_avoid(self, request: RouteRequest, fleet: Sequence[Instance], now: float) -> tuple[RankId, ...]:
        """`fleet` is the instances of the request's model."""
        fields = request.body.fields
        lacks: list[Lack] = ["adapter"] if request.adapter else []
        if fields.get("tools") and fields.get("tool_choice") not in ("none", {"type": "none"}):
            lacks.append("tools")
        if not lacks:
            return ()
        unable = [each for each in fleet if any(self._lacks(each, lack, request, now) for lack in lacks)]
        return _ranks(unable) if len(unable) < len(fleet) else ()

    def refused(
        self, request: RouteRequest, instance: Instance, lack: Lack, fleet: Sequence[Instance], now: float
    ) -> tuple[RankId, ...]:
        """The ranks that a retry should avoid; none if no other instance is worth trying."""
        peers = [each for each in fleet if each.role == instance.role and each.state == "serving"]
        if lack == "context":
            limit = instance.max_model_len
            unable = [each for each in peers if limit is None or (each.max_model_len or 0) <= limit]
        else:
            if len(self._until) >= MAX_REMEMBERED:
                self._until.clear()
            self._until[_key(instance, lack, request)] = now + REMEMBER_SECONDS
            unable = [each for each in peers if self._lacks(each, lack, request, now)]
        return _ranks(unable) if len(unable) < len(peers) else ()

    def _lacks(self, instance: Instance, lack: Lack, request: RouteRequest, now: float) -> bool:
        if lack == "tools" and not instance.parses_tools:
            return True
        return bool(self._until) and self._until.get(_key(instance, lack, request), now) > now


def _key(instance: Instance, lack: Lack, request: RouteRequest) -> tuple[str, Lack, str | None]:
    return instance.id, lack, (request.adapter or "")[:300] if lack == "adapter" else None


def _ranks(instances: Sequence[Instance]) -> tuple[RankId, ...]:
    return tuple((each.id, rank.dp_rank) for each in instances for rank in each.ranks)
