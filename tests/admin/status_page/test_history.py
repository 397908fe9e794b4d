from collections import Counter

import pytest

from coordinator.admin.status_page.history import RECENT_STEPS, History
from coordinator.telemetry.metrics import FrontEndMetrics


def test_each_point_describes_only_its_own_step():
    metrics, history = FrontEndMetrics(), History()
    series = metrics.of("m")
    series.first_token.observe(100)
    series.prompt_tokens.inc(1000)
    history.add(metrics.families(), 0, Counter(), Counter())
    for _ in range(10):
        series.first_token.observe(0.75)
        metrics.requests.labels("m", "/generate", 200).inc()
    series.prompt_tokens.inc(100)
    series.predicted_cached.inc(80)
    series.misses["evicted"].inc()
    history.add(metrics.families(), 5, Counter(), Counter())
    history.add(metrics.families(), 10, Counter(), Counter())

    busy, idle = history.points
    assert (busy.requests_per_second, busy.predicted_hit_rate, busy.reported_hit_rate) == (2, 0.8, None)
    assert (busy.mean_first_token_seconds, busy.p90_first_token_seconds) == pytest.approx((0.75, 0.95))
    assert (idle.requests_per_second, idle.predicted_hit_rate, idle.p90_first_token_seconds) == (0, None, None)
    assert history.misses["evicted"] == 1


def test_the_headline_is_weighted_by_tokens_over_the_recent_steps():
    metrics, history = FrontEndMetrics(), History()
    series, ranks = metrics.of("m"), [("e", 0), ("e", 1)]
    history.add(metrics.families(), 0, Counter(), Counter())
    for now, prompt, cached, rank in [(5, 9900, 9000, 0), (10, 50, 0, 0), (15, 50, 0, 1)]:
        series.reported_prompt.inc(prompt)
        series.reported_cached.inc(cached)
        history.add(metrics.families(), now, Counter([("e", rank)]), Counter({("e", rank): prompt}))
    assert (history.points[-1].reported_hit_rate, history.recent().reported_hit_rate) == (0, 0.9)
    assert (history.recent().predicted_hit_rate, history.recent_seconds) == (None, 15)
    assert [(each.requests, each.open_time) for each in history.rank_shares([ranks])] == [
        (2 / 3, 0.995),
        (1 / 3, 0.005),
    ]
    for step in range(RECENT_STEPS):
        history.add(metrics.families(), 20 + step, Counter(), Counter())
    assert history.recent().reported_hit_rate is history.rank_shares([ranks])[0].requests is None
