"""MindIE-Motor's formulas, with its settings."""

import numpy as np

from coordinator.scheduler.cache_hits import CacheHits
from coordinator.scheduler.filters import Floats
from coordinator.scheduler.policies.base import Policy, ScoringContext


class KvCacheAffinity(Policy):
    """Weighs matched tokens against tokens in flight, by fixed weights."""

    uses_cache = True

    def score(self, hits: CacheHits, context: ScoringContext) -> Floats:
        return self._tokens(hits, context.table.active_tokens) * context.speed.b

    def _tokens(self, hits: CacheHits, active: Floats) -> Floats:
        settings = self.settings.kv_affinity
        matched = np.minimum(np.round(hits.weighted(settings.w_npu, settings.w_cpu, settings.w_disk)), hits.tokens)
        if matched.max() <= settings.hit_rate_threshold * hits.tokens:
            return active
        prefill = np.maximum(hits.tokens - settings.overlap_credit * matched, 0.0)
        if settings.mode == "unified":
            return settings.prefill_load_scale * prefill + settings.load_weight * active
        # Among equally loaded ranks, the gate lets the longer match through.
        least_loaded = np.lexsort((-matched, active + hits.eligible.exclusion_cost))[: settings.load_gate_topn or 2]
        tokens = active + (hits.tokens + 1.0)
        tokens[least_loaded] = (hits.tokens - matched + active / (active.max() + 1))[least_loaded]
        return tokens
