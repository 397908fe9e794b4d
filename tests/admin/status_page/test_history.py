import pytest

from coordinator.admin.status_page.history import History
from coordinator.telemetry.metrics import FrontEndMetrics


def test_each_point_describes_only_its_own_step():
    metrics, history = FrontEndMetrics(), History()
    series = metrics.of("m")
    series.first_token.observe(100)
    series.prompt_tokens.inc(1000)
    history.add(metrics.families(), 0)
    for _ in range(10):
        series.first_token.observe(0.75)
        metrics.requests.labels("m", "/generate", 200).inc()
    series.prompt_tokens.inc(100)
    series.predicted_cached.inc(80)
    series.misses["evicted"].inc()
    history.add(metrics.families(), 5)
    history.add(metrics.families(), 10)

    busy, idle = history.points
    assert (busy.requests_per_second, busy.predicted_hit_rate, busy.reported_hit_rate) == (2, 0.8, None)
    assert (busy.mean_first_token_seconds, busy.p90_first_token_seconds) == pytest.approx((0.75, 0.95))
    assert (idle.requests_per_second, idle.predicted_hit_rate, idle.p90_first_token_seconds) == (0, None, None)
    assert history.misses["evicted"] == 1
