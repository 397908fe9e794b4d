import asyncio

import pytest

from coordinator.conductor.events import time_slicer


@pytest.mark.parametrize(("cpu_seconds", "runs"), [(1000.0, 1), (0.0, 3)], ids=["costly", "descheduled"])
async def test_a_step_that_took_long_rests_only_if_it_used_the_cpu(monkeypatch, cpu_seconds, runs):
    clocks, ran, other_ran = {"wall": 0.0, "cpu": 0.0}, [], asyncio.Event()
    monkeypatch.setattr(time_slicer, "perf_counter", lambda: clocks["wall"])
    monkeypatch.setattr(time_slicer, "thread_time", lambda: clocks["cpu"])

    def slow():
        clocks["wall"] += 1000
        clocks["cpu"] += cpu_seconds
        ran.append(True)
        return len(ran) < 3

    slicer = time_slicer.TimeSlicer()
    slicer.wake(slow)
    slicer.wake(slow)
    slicer.wake(other_ran.set)
    for _ in range(10):
        await asyncio.sleep(0)
    assert (len(ran), other_ran.is_set()) == (runs, True)


async def test_a_step_goes_on_after_its_rest(monkeypatch):
    monkeypatch.setattr(time_slicer, "LONG_STEP_SECONDS", -1)
    left, done = [2, 1], asyncio.Event()
    time_slicer.TimeSlicer().wake(lambda: bool(left.pop()) if left else done.set())
    await asyncio.wait_for(done.wait(), 30)
