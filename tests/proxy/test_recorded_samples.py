"""What a recorded trace holds of a request with several sequences."""

from coordinator.simulate.trace import read_trace
from tests.proxy.wire import completion, whole


async def test_samples_and_batches_are_not_recorded_as_one_long_reply(rig, tmp_path):
    await rig.start({}, telemetry={"trace_file": str(tmp_path / "trace")})
    rig.scripts = [whole(completion("a", "stop") | {"usage": {"prompt_tokens": 5, "completion_tokens": 60}})]
    await rig.client.post("/v1/completions", json={"prompt": [[5, 6], [7, 8, 9]], "n": 3})
    assert [(each.prompt_tokens, each.output_tokens) for each in read_trace(tmp_path / "trace")] == [(3, 10)] * 3
