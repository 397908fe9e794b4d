from coordinator.admin.reports import InstanceReport, RankReport
from coordinator.admin.status_page import tables
from coordinator.admin.status_page.recent_counts import RecentCounts
from coordinator.core.placement import RankLoad, TeamQueue, WorkingSet
from coordinator.core.records import MetricFamily


def totals(*samples):
    return [MetricFamily("", "counter", "", [(f"kv_coordinator_{name}", *rest) for name, *rest in samples])]


def risen(*samples):
    counts = RecentCounts(2)
    counts.add([])
    counts.add(totals(*samples))
    return counts.increases


def instance(name, *loads, **fields):
    usual = {"url": "", "source": "", "state": "serving", "cordoned": False, "error": None, "warnings": ()}
    ranks = [RankReport(number, number, True, None, load=load) for number, load in enumerate(loads)]
    return InstanceReport(id=name, open_requests=0, model="m", ranks=ranks, **usual | {"role": "mixed"} | fields)


def test_only_the_last_steps_count_and_a_series_may_start_again():
    counts, seen = RecentCounts(2), []
    for total in (100, 110, 113, 113, 0, 5):
        counts.add(totals(("retries_total", {"cause": "busy"}, total)))
        seen.append(counts.increases.by("retries_total", "cause")["busy",])
    assert seen == [0, 10, 13, 3, 0, 5]


def test_a_team_that_waits_comes_before_one_that_does_more_work():
    usage = [("big", "prompt", 1000), ("big", "cached", 250), ("big", "output", 7), ("small", "prompt", 10)]
    recent = risen(*(("usage_tokens_total", {"key": team, "model": "m", "kind": kind}, n) for team, kind, n in usage))
    queues = [TeamQueue(model, "waiting", 0, 3.0, 2, 1, seconds) for model, seconds in (("m", 4.0), ("n", 9.0))]
    waiting, big, small = tables.team_rows(queues, recent)
    assert (waiting.queued, waiting.running, waiting.longest_wait_seconds, waiting.shares) == (4, 2, 9.0, [3.0])
    assert (big.cached_share, big.output_tokens, waiting.cached_share, small.team) == (0.25, 7, None, "small")


def test_a_pairs_slots_are_those_of_its_decode_ranks():
    fleet = [
        instance("p", RankLoad(in_flight=2, queued=3), role="prefill"),
        instance("d", *[RankLoad(in_flight=5, max_running=8)] * 2, role="decode"),
    ]
    (row,) = tables.queue_rows(fleet, [], [WorkingSet("m", 4, 0, 0, None)], risen())
    assert (row.queued, row.deferred, row.running, row.slots, row.mean_wait_seconds) == (7, 4, 10, 16, None)


def test_a_canary_stands_beside_the_others_of_its_role_together():
    fleet = [instance("new", traffic_share=0.25), instance("a"), instance("b"), instance("d", role="decode")]
    results = [("new", "ok", 15), ("new", "failed", 5), ("a", "ok", 30), ("b", "ok", 50), ("d", "ok", 100)]
    recent = risen(*(("instance_requests_total", {"engine_instance": i, "result": r}, n) for i, r, n in results))
    rows = [(r.instance, r.traffic_share, r.request_share, r.failed_share) for r in tables.canary_rows(fleet, recent)]
    assert rows == [("new", 0.25, 0.2, 0.25), (None, 0.75, 0.8, 0)]
