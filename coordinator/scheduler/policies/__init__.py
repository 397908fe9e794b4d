"""The policies, one to a file, by the names that the settings use. docs/scheduling.md has their formulas."""

from coordinator.scheduler.policies.base import Policy
from coordinator.scheduler.policies.kv_cache_affinity import KvCacheAffinity
from coordinator.scheduler.policies.load_balance import LoadBalance
from coordinator.scheduler.policies.predicted_latency import PredictedLatency
from coordinator.scheduler.policies.round_robin import RoundRobin

POLICIES: dict[str, type[Policy]] = {
    "predicted_latency": PredictedLatency,
    "kv_cache_affinity": KvCacheAffinity,
    "load_balance": LoadBalance,
    "round_robin": RoundRobin,
}
