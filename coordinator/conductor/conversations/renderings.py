"""Counts the requests whose token ids we got wrong, and works out which of their features is the likely cause."""

import logging
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from coordinator.conductor.conversations.turns import SentTurn
from coordinator.core.content import FEATURES, TEMPLATE, WrongRendering

log = logging.getLogger(__name__)

LOG_SECONDS = 600.0
MAX_SCORE = 8
POSITION_SLACK = 0.05
"""A token's place in the content is known to about this share of the prompt."""

_ORDER = {feature: place for place, feature in enumerate(FEATURES)}


@dataclass(slots=True)
class _Count:
    requests: int = 0
    last_at: float = 0.0
    logged_at: float = -math.inf
    evidence: str = ""


class Renderings:
    """What live traffic has shown of our renderings, for each instance."""

    def __init__(self) -> None:
        self._scores: dict[tuple[str, str], dict[str, int]] = {}
        """By model and dialect, then by feature: above 0 if lately rendered right, below 0 if lately blamed."""
        self._counts: dict[tuple[str, str], _Count] = {}

    def keep_only(self, instances: Container[str], dialects: Container[tuple[str, str]]) -> None:
        self._counts = {key: count for key, count in self._counts.items() if key[0] in instances}
        self._scores = {key: scores for key, scores in self._scores.items() if key in dialects}

    def was_right(self, turn: SentTurn) -> None:
        scores = self._scores.setdefault((turn.scope[0], turn.dialect), {})
        for feature in (TEMPLATE, *turn.content.features):
            if (score := scores.get(feature, 0)) < MAX_SCORE and feature in _ORDER:
                scores[feature] = score + 1

    def in_doubt(self, model: str, dialect: str, features: Iterable[str]) -> bool:
        scores = self._scores.get((model, dialect))
        if not scores or min(scores.values()) >= 0:
            return False
        return any(scores.get(feature, 0) < 0 for feature in (TEMPLATE, *features))

    def blame(self, turn: SentTurn, right_share: float | None) -> str:
        """`right_share` is how much of the prompt comes before the first wrong block, if the events show that."""
        scores, content = self._scores.get((turn.scope[0], turn.dialect), {}), turn.content
        limit = 1.0 if right_share is None else right_share + POSITION_SLACK
        starts = {name: content.share(part) for name, part in content.features.items() if name in _ORDER}
        suspects = [TEMPLATE, *(name for name, start in starts.items() if start <= limit)]
        if scores.get(TEMPLATE, 0) < 0:
            return TEMPLATE
        unproven = [name for name in suspects if scores.get(name, 0) <= 0]
        if right_share is None:
            return min(unproven or suspects, key=_ORDER.__getitem__)
        # Of those, the ones that begin nearest to the first wrong block.
        latest = max(starts.get(name, 0.0) for name in unproven or suspects)
        near = (name for name in unproven or suspects if starts.get(name, 0.0) >= latest - POSITION_SLACK)
        return min(near, key=_ORDER.__getitem__)

    def was_wrong(self, turn: SentTurn, feature: str, evidence: str) -> None:
        scores = self._scores.setdefault((turn.scope[0], turn.dialect), {})
        scores[feature] = max(scores.get(feature, 0) // 2 - 1, -1)
        instance, now = turn.cache.rank[0], turn.ended_at
        count = self._counts.setdefault((instance, feature), _Count())
        count.requests, count.last_at, count.evidence = count.requests + 1, now, evidence
        if now >= count.logged_at + LOG_SECONDS:
            count.logged_at = now
            log.warning(
                "%s renders a %s request differently from us, probably because of its %s: %s. Such conversations "
                "are followed by their content; check the model's chat_template and the instance's version",
                *(instance, turn.route, feature, evidence),
            )

    def statuses(self, now: float) -> list[WrongRendering]:
        return [
            WrongRendering(instance, feature, count.requests, now - count.last_at, count.evidence)
            for (instance, feature), count in self._counts.items()
        ]
