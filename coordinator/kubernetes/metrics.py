"""Discovery's series on /metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from coordinator.kubernetes.discovery import PodDiscovery
from coordinator.kubernetes.plan import PodState


def pod_families(discovery: PodDiscovery) -> Iterator[Metric]:
    if not discovery.sources:
        return
    watch = GaugeMetricFamily("kv_coordinator_kubernetes_watch_up", "1 while pods are followed.", labels=["model"])
    pods = GaugeMetricFamily("kv_coordinator_kubernetes_pods", "Pods that match.", labels=["model", "state"])
    for model, source in discovery.sources.items():
        watch.add_metric([model], source.follower.is_current)
        for state in get_args(PodState):
            pods.add_metric([model, state], source.plan.pods[state])
    yield from (watch, pods)
