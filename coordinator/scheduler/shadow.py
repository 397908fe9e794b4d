"""A second policy, scored on the live policy's traffic and ledger. It never moves a request."""

from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.load.speed import attention_pairs
from coordinator.scheduler.policies.base import Policy, ScoringContext


class Shadow:
    """Totals that compare the shadow policy's choices with the live policy's."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._turn: Floats | None = None
        self.totals = dict.fromkeys(("placements", "agreements", "prompt_tokens"), 0.0)
        for side in ("live", "shadow"):
            self.totals |= {f"{side}_cached_tokens": 0.0, f"{side}_predicted_seconds": 0.0}

    def compare(self, hits: CacheHits, context: ScoringContext, live_slot: int) -> None:
        table, totals = context.table, self.totals
        if self._turn is None or len(self._turn) != len(table.turn):
            self._turn = table.turn - table.turn.max()
        shadow_slot = table.cheapest(self.policy.score(hits, context) + hits.eligible.exclusion_cost, 1, self._turn)[0]
        totals["placements"] += 1
        totals["agreements"] += shadow_slot == live_slot
        totals["prompt_tokens"] += hits.tokens
        self._turn[shadow_slot] = totals["placements"]
        for side, slot in (("live", live_slot), ("shadow", shadow_slot)):
            cached = hits.cached.item(slot)
            own = context.speed.seconds(hits.tokens - cached, attention_pairs(hits.tokens, cached))
            totals[f"{side}_cached_tokens"] += cached
            wait = table.wait_seconds(own, context.now).item(slot)
            totals[f"{side}_predicted_seconds"] += wait + own * table.factor.item(slot)
