"""Which failures the supervisor hears of as a rank's own."""

import pytest

from tests.proxy.wire import STREAM_HEAD, STREAMED, stream, whole

ERROR = whole({"error": {"message": "cannot read the image"}}, 500)


def failures(rig):
    return {each.rank[0]: each.failed for each in rig.proxy.engines.take_activity(()) if each.failed}


async def post(rig, *scripts):
    rig.scripts = list(scripts)
    return (await rig.client.post("/v1/completions", json=STREAMED)).status_code


@pytest.mark.parametrize(("failure", "status"), [(ERROR, 500), ([STREAM_HEAD, None], 502)], ids=["error", "hang-up"])
async def test_a_failure_counts_only_if_another_rank_serves_the_request(rig, failure, status):
    await rig.start({}, {}, {}, {})
    assert [await post(rig, *[failure] * 4) for _ in range(6)] == [status] * 6
    assert failures(rig) == {}
    assert await post(rig, failure, stream("a")) == 200
    assert failures(rig) == {rig.last_record().attempts[0].instance: 1}


@pytest.mark.parametrize("status", [429, 503, 529])
async def test_a_busy_engine_is_passed_over_and_not_blamed(rig, status):
    await rig.start()
    assert await post(rig, whole({"message": "The request queue is full."}, status), stream("a")) == 200
    assert failures(rig) == {}


@pytest.mark.parametrize(("trial", "counted"), [(whole({}), {}), (ERROR, {"a": 2})], ids=["sound", "broken"])
async def test_without_retries_a_trial_of_one_token_decides(rig, trial, counted):
    await rig.start({}, retries={"max_attempts": 1}, health={"breaker_failures": 2})
    assert await post(rig, ERROR) == 500
    assert (len(rig.requests), failures(rig)) == (1, {})
    assert await post(rig, ERROR, trial) == 500
    await rig.until(lambda: len(rig.requests) == 3 and not rig.proxy.engines.open_calls)
    assert (rig.requests[2]["max_tokens"], failures(rig)) == (1, counted)
