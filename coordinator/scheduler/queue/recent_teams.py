"""Which teams have used a model lately. What is sent to an engine cannot be overtaken, so less is sent ahead then."""

from collections.abc import Container

from coordinator.core.placement import PlacementRequest

MEMORY_SECONDS = 120.0
MOST_TEAMS = 8


class RecentTeams:
    """For each model, the last few teams that sent a request: when, and whether they had little queued."""

    def __init__(self) -> None:
        self._models: dict[str, dict[str, tuple[float, bool]]] = {}

    def keep_models(self, models: Container[str]) -> None:
        self._models = {name: teams for name, teams in self._models.items() if name in models}

    def saw(self, request: PlacementRequest, light: bool, now: float) -> None:
        teams = self._models.setdefault(request.model, {})
        teams.pop(request.team, None)
        teams[request.team] = now + MEMORY_SECONDS, light
        if len(teams) > MOST_TEAMS:
            del teams[next(iter(teams))]

    def has_other(self, request: PlacementRequest, now: float, *, light_only: bool = False) -> bool:
        """Whether there is a team besides the request's own."""
        return any(
            until > now and name != request.team and (light or not light_only)
            for name, (until, light) in self._models.get(request.model, {}).items()
        )
