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
        self._until: dict[tuple[Lack, str | None], dict[str, float]] = {}
        """By what is lacking and then by instance, until when its refusal counts."""

    def ranks_to_avoid(self, request: RouteRequest, fleet: Sequence[Instance], now: float) -> tuple[RankId, ...]:
        """`fleet` is the instances of the request's model."""
        fields = request.body.fields
        lacks: list[Lack] = ["adapter"] if request.adapter else []
        if fields.get("tools") and fields.get("tool_choice") not in ("none", {"type": "none"}):
            lacks.append("tools")
        if not lacks:
            return ()
        unable = self._lacking(fleet, lacks, request, now)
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
            key = _key(lack, request)
            self._until[key] = self._recent(key, now) | {instance.id: now + REMEMBER_SECONDS}
            unable = self._lacking(peers, [lack], request, now)
        return _ranks(unable) if len(unable) < len(peers) else ()

    def _lacking(
        self, instances: Sequence[Instance], lacks: list[Lack], request: RouteRequest, now: float
    ) -> list[Instance]:
        """Every request of an agent comes here, so it makes no call for each instance."""
        refusing = {name for lack in lacks for name in self._recent(_key(lack, request), now)} if self._until else ()
        needs_parser = "tools" in lacks
        return [each for each in instances if each.id in refusing or (needs_parser and not each.parses_tools)]

    def _recent(self, key: tuple[Lack, str | None], now: float) -> dict[str, float]:
        return {name: until for name, until in self._until.get(key, {}).items() if until > now}


def _key(lack: Lack, request: RouteRequest) -> tuple[Lack, str | None]:
    return lack, (request.adapter or "")[:300] if lack == "adapter" else None


def _ranks(instances: Sequence[Instance]) -> tuple[RankId, ...]:
    return tuple((each.id, rank.dp_rank) for each in instances for rank in each.ranks)
