"""Estimates the output of a reply that is not streamed and is given up, of which an engine sends nothing."""

from collections import deque
from collections.abc import Collection

from coordinator.routing.request import RouteRequest

RECENT_REPLIES = 64


class ReplySpeeds:
    """How long each model's recent replies were, and how long they took from their placement."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[tuple[float, float]]] = {}
        """By model, each reply's tokens for one sequence, and its seconds."""

    def keep_only(self, models: Collection[str]) -> None:
        self._recent = {model: self._recent.get(model) or deque(maxlen=RECENT_REPLIES) for model in models}

    def add(self, request: RouteRequest, output_tokens: int, seconds: float) -> None:
        if (recent := self._recent.get(request.model)) is not None and seconds > 0:
            recent.append((output_tokens / request.api.sequences(request.body.fields), seconds))

    def output_after(self, request: RouteRequest, seconds: float) -> int:
        """At most the longest recent reply, so that a rank that hangs does not run up a bill."""
        if not (recent := self._recent.get(request.model)):
            return 0
        api, fields = request.api, request.body.fields
        lengths, durations = zip(*recent, strict=True)
        tokens = min(seconds * sum(lengths) / sum(durations), max(lengths))
        if (most := api.max_output_tokens(fields)) is not None:
            tokens = min(tokens, most)
        return int(tokens * api.sequences(fields))
