"""The faults. One engine is out at a time, so that every request has somewhere to go; the conductor may be out too."""

import asyncio
import random
import signal
from collections import Counter

from bench.chaos.fleet import Fleet

_ENGINE_FAULTS = {"engine killed": signal.SIGKILL, "engine frozen": signal.SIGSTOP, "engine restarted": signal.SIGTERM}
_CONDUCTOR_FAULTS = {
    "conductor killed": signal.SIGKILL,
    "conductor frozen": signal.SIGSTOP,
    "conductor restarted": signal.SIGTERM,
}


async def break_engines(fleet: Fleet, draw: random.Random, done: Counter[str], calm_seconds: float) -> None:
    """One round: each kind of fault once."""
    for name in draw.sample(list(_ENGINE_FAULTS), len(_ENGINE_FAULTS)):
        await asyncio.sleep(draw.uniform(0.5, 1.5) * calm_seconds)
        worker = draw.choice(fleet.workers)
        worker.server.signal_group(_ENGINE_FAULTS[name])
        if _ENGINE_FAULTS[name] == signal.SIGSTOP:
            # Some freezes end before they are noticed, and some after.
            await asyncio.sleep(draw.uniform(2.0, 6.0))
            worker.server.signal_group(signal.SIGCONT)
        else:
            await asyncio.to_thread(worker.stop)
            worker.start()
        await fleet.wait_for_workers()
        done[name] += 1


async def break_conductor(fleet: Fleet, draw: random.Random, done: Counter[str], calm_seconds: float) -> None:
    """One round: each kind of fault once. It is for `serve` to notice, and to start another."""
    for name in draw.sample(list(_CONDUCTOR_FAULTS), len(_CONDUCTOR_FAULTS)):
        # Longer than for engines, so that most requests still go through the ledger.
        await asyncio.sleep(draw.uniform(2.0, 5.0) * calm_seconds)
        while (conductor := fleet.conductor()) is None:
            await asyncio.sleep(0.2)
        conductor.send_signal(_CONDUCTOR_FAULTS[name])
        while conductor.is_running():
            await asyncio.sleep(0.2)
        await fleet.wait_for_conductor()
        done[name] += 1
