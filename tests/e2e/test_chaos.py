from bench.chaos.run import Plan, run


async def test_a_short_chaos_run_loses_nothing(smol_tokenizer):
    report = await run(Plan(str(smol_tokenizer), requests=100, clients=8, calm_seconds=0.5, timeout_seconds=200))
    assert report.passed, (report.failures[:5], report.left_over, report.log[-4000:])
    assert report.replies["right"] >= 100
    assert all(report.usage[team, "output"] for team in ("asking", "silent"))
    assert len(report.faults) == 6
    assert report.events.dropped > 0
    assert report.metrics["continued_streams_total"] > 0
