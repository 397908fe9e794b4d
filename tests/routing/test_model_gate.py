import itertools
import time
from types import SimpleNamespace

import pytest

from coordinator.core.placement import PlacementRequest
from coordinator.routing import model_gate


@pytest.mark.parametrize("readings", range(1, 8))
async def test_a_request_goes_on_at_whichever_moment_its_hold_runs_out(monkeypatch, readings):
    clock = itertools.chain([999.999] * readings, itertools.repeat(1000.0))
    monkeypatch.setattr(model_gate, "time", SimpleNamespace(time=lambda: next(clock), monotonic=time.monotonic))
    gate = model_gate.ModelGate()
    gate.set_holds({"m": 1000.0})
    await gate.wait(PlacementRequest("m", 1, ()), time.monotonic())
    assert gate.take_waiting() == {}
