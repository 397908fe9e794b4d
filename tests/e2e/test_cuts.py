from bench.chaos.cuts.sweep import WHOLE_SCRIPT, cut_stand_in


async def test_reasoning_and_tool_calls_survive_a_cut_between_any_two_kinds_of_event(smol_tokenizer):
    report = await cut_stand_in(smol_tokenizer, [WHOLE_SCRIPT], everywhere=False)
    assert not report.failures, "\n".join(report.failures[:5])
    assert report.replies["right"] >= 50
    assert report.continued > 0
