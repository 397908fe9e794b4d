"""One router on one workload, with a fresh fleet, in a network namespace of its own.

`bench.ttft` starts this for each plan. It prints a line when it is ready, sends nothing until it reads one, and then
prints its result, so that no run is timed while another is starting.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import httpx
import msgspec
import numpy as np
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from bench import namespace, peers
from bench.ttft import chats, routers, scaled
from bench.ttft.client import Client
from bench.ttft.replay import EngineTotals, Replay
from bench.ttft.results import Plan, Run
from bench.ttft.workloads import BLOCK_TOKENS, RANKS, WORKLOADS
from coordinator.demo.launch import Server, free_ports, local_url
from coordinator.process.file_limit import raise_file_limit
from coordinator.simulate.agents import LoopSummary
from coordinator.simulate.summary import pooled_share

SETTLE_SECONDS = 2.5
"""For a router that already answers to finish taking in its engines and their event streams."""


def run(plan: Plan, traces: Path, folder: Path, http: httpx.Client) -> None:
    workload, port = WORKLOADS[plan.workload], free_ports()
    name, flags = routers.split(plan.router)
    is_dynamo = peers.package_of(name) == "dynamo"
    requests = workload.requests(traces, plan.seed, plan.limit)
    pooled = None if workload.agents else pooled_share(requests, RANKS * workload.cache_blocks, BLOCK_TOKENS)
    scaled.write_model(folder)
    groups = scaled.engine_groups(workload.ranks(), folder, plan.speed)
    with (
        peers.engines(groups, is_dynamo, chats.WORKER if plan.chats else peers.WORKER) as fleet,
        routers.launch(plan, port, fleet, folder) as router,
    ):
        peers.wait_until_serving(port, scaled.MODEL)
        time.sleep(SETTLE_SECONDS)
        gc.freeze()
        print("ready", flush=True)
        input()
        if plan.chats:
            client, body_of = Client(port, chats.PATH), partial(chats.body, case=plan.chats)
        else:
            client, body_of = Client(port), partial(scaled.body, as_ids=routers.takes_ids(name))
        replay = Replay(client, plan.speed, body_of, partial(_engine_totals, http, fleet))
        psutil.cpu_percent()
        before = _cpu_seconds(router)
        summary = uvloop.run(
            replay.closed_loop(requests, workload.loop(plan.seed)) if workload.agents else replay.open_loop(requests)
        )
        result = Run(
            plan=plan,
            summary=summary,
            flags=" ".join(flags or routers.peer_flags(name, plan.workload, plan.speed)),
            turns_per_minute=summary.turns_per_minute if isinstance(summary, LoopSummary) else None,
            refusals=replay.refusals,
            overloaded=replay.overloaded,
            pooled_share=pooled,
            engine_requests_each=replay.engine_requests_each,
            machine_cpu_share=psutil.cpu_percent() / 100,
            cpu_seconds={part: round(after - before[part], 2) for part, after in _cpu_seconds(router).items()},
            send_lag_p99_seconds=float(np.percentile(replay.send_lags_seconds, 99)),
            events_applied_share=_events_applied_share(http, port) if is_dynamo else None,
        )
        print(msgspec.json.encode(result).decode(), flush=True)


def _samples(http: httpx.Client, url: str) -> Iterator[Sample]:
    for family in text_string_to_metric_families(http.get(f"{url}/metrics").raise_for_status().text):
        yield from family.samples


def _engine_totals(http: httpx.Client, fleet: Sequence[peers.Engine]) -> EngineTotals:
    samples = [sample for engine in fleet for sample in _samples(http, engine.url)]

    def total(name: str) -> float:
        return sum(sample.value for sample in samples if sample.name == f"vllm:{name}_total")

    return EngineTotals(total("prefix_cache_queries") - total("prefix_cache_hits"), total("request_success"))


def _events_applied_share(http: httpx.Client, port: int) -> float:
    events = [each for each in _samples(http, local_url(port)) if "kv_cache_events_applied" in each.name]
    applied = sum(each.value for each in events if each.labels["status"] == "ok")
    return applied / max(sum(each.value for each in events), 1)


def _cpu_seconds(router: Sequence[Server]) -> dict[str, float]:
    client, parents = psutil.Process(), [psutil.Process(server.process.pid) for server in router]
    routing = {each for parent in parents for each in (parent, *parent.children(recursive=True))}
    parts = {"client": {client}, "router": routing, "engines": set(client.children(recursive=True)) - routing}
    return {part: sum(sum(each.cpu_times()[:2]) for each in processes) for part, processes in parts.items()}


if __name__ == "__main__":
    namespace.set_up_loopback()
    raise_file_limit()
    with tempfile.TemporaryDirectory() as scratch, httpx.Client(timeout=60, trust_env=False) as session:
        run(msgspec.json.decode(sys.argv[1], type=Plan), Path(sys.argv[2]), Path(scratch), session)
