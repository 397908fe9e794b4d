"""One router on one workload, over real sockets or in the simulator."""

import time
from collections.abc import Sequence
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop
from msgspec import Struct

from bench import peers
from bench.ttft import scaled
from bench.ttft.formulas import FORMULAS
from bench.ttft.replay import Client
from bench.ttft.workloads import BLOCK_TOKENS
from coordinator.demo.launch import Server, free_ports, local_url, start_coordinator
from coordinator.simulate.engine import RankSpec
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.summary import Summary, summarise
from coordinator.simulate.trace import TraceRequest

OURS = "kv-coordinator"
SETTLE_SECONDS = 2.5
"""For a router that already answers to finish taking in its engines and their event streams."""
CPU_BOUND_SHARE = 0.85
CPU_BOUND_LAG_SECONDS = 0.02
SIMULATED_ROUND_TRIP_SECONDS = 0.06
"""3 ms of real time, at the default speed."""


class Run(Struct, frozen=True, omit_defaults=True):
    router: str
    summary: Summary
    simulated: bool = False
    overloaded: bool = False
    """It was cut off after `summary.requests` requests."""
    machine_cpu_share: float = 0.0
    send_lag_p99_seconds: float = 0.0

    @property
    def cpu_bound(self) -> bool:
        return self.machine_cpu_share > CPU_BOUND_SHARE or self.send_lag_p99_seconds > CPU_BOUND_LAG_SECONDS


def over_sockets(
    router: str, requests: Sequence[TraceRequest], ranks: Sequence[RankSpec], model: Path, speed: float
) -> Run:
    port = free_ports()
    with scaled.fleet(ranks, model, speed) as engines, _launch(router, port, engines):
        _wait_until_serving(port)
        psutil.cpu_percent()
        # Given text, vllm-router has every engine tokenize every prompt, which swamps sped-up workers. smg needs text.
        as_ids = not router.startswith("smg")
        replayed = uvloop.run(Client(port, speed).replay(requests, as_ids))
        return Run(
            router,
            summarise(replayed.answers, replayed.sent),
            overloaded=replayed.overloaded,
            machine_cpu_share=psutil.cpu_percent() / 100,
            send_lag_p99_seconds=float(np.percentile(replayed.send_lags_seconds, 99)),
        )


def simulated(router: str, requests: Sequence[TraceRequest], ranks: Sequence[RankSpec]) -> Run:
    scenario = Scenario(
        ranks, BLOCK_TOKENS, round_trip_seconds=SIMULATED_ROUND_TRIP_SECONDS, score=FORMULAS.get(router)
    )
    return Run(router, summarise(Simulation(scenario).run(requests), len(requests)), simulated=True)


def _launch(router: str, port: int, engines: Sequence[peers.Engine]) -> Server:
    if router == OURS:
        return start_coordinator(port, free_ports(), "--engine", *(engine.url for engine in engines))
    return peers.launch(router, port, engines, scaled.MODEL, scaled.BLOCK_WORDS)


def _wait_until_serving(port: int) -> None:
    probe = {"model": scaled.MODEL, "prompt": scaled.VOCABULARY[0], "max_tokens": 1}
    time.sleep(SETTLE_SECONDS)
    for _ in range(100):
        reply = httpx.post(f"{local_url(port)}/v1/completions", json=probe, trust_env=False)
        if reply.is_success:
            return
        time.sleep(0.3)
    raise RuntimeError(f"the router answers {reply.status_code}: {reply.text}")
