"""Replaces `serve` again and again under load, and counts the requests that fail.

    python -m bench.restart [--first DIR] [--processes N] [--rounds N]

Half the clients open a connection for each request, and half keep theirs alive. None of them ever retries.
"""

import argparse
import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import httpx

from coordinator.demo.launch import Server, free_ports, local_url, start_worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALM_SECONDS = 1.0
TAKEOVER_SECONDS = 120.0


async def send_requests(url: str, number: int, counts: Counter[tuple[str, str]], stop: asyncio.Event) -> None:
    keeps_alive, streamed = number % 2 == 1, number % 4 >= 2
    kind = ("kept alive" if keeps_alive else "new connection") + (", streamed" if streamed else "")
    body = {"model": "m", "prompt": f"Client {number} says hello. " * 20, "max_tokens": 4, "stream": streamed}
    limits = httpx.Limits(max_keepalive_connections=int(keeps_alive))
    async with httpx.AsyncClient(limits=limits, timeout=30, trust_env=False) as client:
        while not stop.is_set():
            try:
                reply = await client.post(f"{url}/v1/completions", json=body)
                outcome = "ok" if reply.status_code == 200 and '"length"' in reply.text else str(reply.status_code)
            except httpx.HTTPError as error:
                outcome = type(error).__name__
            counts[kind, outcome] += 1


async def probe(url: str, counts: Counter[tuple[str, str]], stop: asyncio.Event) -> None:
    async with httpx.AsyncClient(limits=httpx.Limits(max_keepalive_connections=0), trust_env=False) as client:
        while not stop.is_set():
            try:
                status = (await client.get(f"{url}/readyz", timeout=30)).status_code
                counts["/readyz", "ok" if status == 200 else str(status)] += 1
            except httpx.HTTPError as error:
                counts["/readyz", type(error).__name__] += 1
            await asyncio.sleep(0.05)


@contextlib.contextmanager
def first_serve(folder: Path | None, flags: list[object]) -> Iterator[Server]:
    if folder is None:
        server = Server.module("coordinator", "serve", *flags)
    else:
        server = Server(
            "env", "-C", folder, f"PYTHONPATH={folder}", sys.executable, "-m", "coordinator", "serve", *flags
        )
    with server:
        yield server


async def run(args: argparse.Namespace) -> Counter[tuple[str, str]]:
    engine_port, port, admin_port = free_ports(), free_ports(), free_ports()
    timed = ("--backend", "timed", "--zero-cost", "--model", args.model, "--served-model-name", "m")
    flags = ["--engine", local_url(engine_port), "--port", port, "--admin-port", admin_port]
    flags += ["--processes", args.processes, "--log-level", "warning"]
    counts: Counter[tuple[str, str]] = Counter()
    stop = asyncio.Event()
    with contextlib.ExitStack() as running:
        running.enter_context(start_worker(engine_port, *timed))
        old = running.enter_context(first_serve(args.first and args.first.absolute(), flags))
        old.wait_ready(f"{local_url(admin_port)}/readyz")
        async with asyncio.TaskGroup() as load:
            load.create_task(probe(local_url(admin_port), counts, stop))
            for number in range(args.clients):
                load.create_task(send_requests(local_url(port), number, counts, stop))
            for _ in range(args.rounds):
                await asyncio.sleep(CALM_SECONDS)
                new = running.enter_context(Server.module("coordinator", "serve", *flags, "--take-over"))
                async with asyncio.timeout(TAKEOVER_SECONDS):
                    while old.process.poll() is None:
                        if new.process.poll() is not None:
                            raise RuntimeError(f"the new serve ended:\n{new.output()}")
                        await asyncio.sleep(0.1)
                old = new
            await asyncio.sleep(CALM_SECONDS)
            stop.set()
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=Path, metavar="DIR", help="a checkout from which to run the first serve")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL, help="a folder or a hub name, for its tokenizer")
    counts = asyncio.run(run(parser.parse_args()))
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind:26} {outcome:22} {count:7}")
    return int(any(outcome != "ok" for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
