"""What watching a fleet costs: one poll beside httpx, and the CPU of an idle `serve`. Run `python -m bench.polling`."""

import argparse
import time
from collections.abc import Awaitable, Callable

import httpx
import psutil
import uvloop

from coordinator.demo.launch import free_ports, local_url, start_coordinator, start_worker
from engine_adapters.discovery.client import EngineClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLLS = 500


async def _cpu_seconds(poll: Callable[[], Awaitable[object]]) -> float:
    await poll()
    began = time.process_time()
    for _ in range(POLLS):
        await poll()
    return (time.process_time() - began) / POLLS


async def compare_with_httpx(url: str) -> None:
    client = EngineClient(url)
    ours = await _cpu_seconds(client.check_health)
    await client.close()
    async with httpx.AsyncClient(trust_env=False) as peer:
        theirs = await _cpu_seconds(lambda: peer.get(f"{url}/health"))
    print(f"one poll: {ours * 1e6:.0f} us of CPU, httpx {theirs * 1e6:.0f} us, ratio {ours / theirs:.2f}")


def measure_idle(urls: list[str], seconds: float) -> None:
    with start_coordinator(0, free_ports(), "--engine", *urls) as server:
        time.sleep(2)
        supervisor = psutil.Process(server.process.pid)
        before = {process: sum(process.cpu_times()[:2]) for process in (supervisor, *supervisor.children())}
        time.sleep(seconds)
        for process, used in before.items():
            share = (sum(process.cpu_times()[:2]) - used) / seconds
            print(f"idle with {len(urls)} instances: {process.cmdline()[2]} uses {share:.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    port = free_ports(args.instances)
    urls = [local_url(port + index) for index in range(args.instances)]
    flags = ("--backend", "timed", "--model", MODEL, "--instances", args.instances, "--dp-size", 2, "--num-blocks", 64)
    with start_worker(port, *flags) as workers:
        workers.wait_ready(f"{urls[-1]}/health")
        uvloop.run(compare_with_httpx(urls[0]))
        measure_idle(urls, args.seconds)


if __name__ == "__main__":
    main()
