import asyncio

import pytest

from coordinator.routing.pacing import TURN_SECONDS, Pacer


class Work:
    """Jobs whose every step takes a whole turn on a made-up clock."""

    def __init__(self):
        self.steps = []
        self.pacer = Pacer(lambda: len(self.steps) * TURN_SECONDS * 1.01)

    def start(self, name, count):
        def job():
            for _ in range(count - 1):
                self.steps.append(name)
                yield
            self.steps.append(name)
            if name == "bad":
                raise ValueError(name)
            return name

        return asyncio.create_task(self.pacer.run(job()))


async def test_many_jobs_share_one_turn_in_each_pass_of_the_loop():
    work = Work()
    jobs = asyncio.gather(*(work.start(number, 3) for number in range(20)))
    while not jobs.done():
        before = len(work.steps)
        await asyncio.sleep(0)
        assert len(work.steps) - before <= 1
    assert jobs.result() == list(range(20))


async def test_a_short_job_overtakes_long_ones_and_a_cancelled_one_stops():
    work = Work()
    long = [work.start("long", 1000) for _ in range(5)]
    while len(work.steps) < 20:
        await asyncio.sleep(0)
    assert await work.start("short", 2) == "short"
    assert len(work.steps) < 30
    for job in long:
        job.cancel()
    work.steps.clear()
    with pytest.raises(ValueError, match="bad"):
        await work.start("bad", 50)
    assert "long" not in work.steps
