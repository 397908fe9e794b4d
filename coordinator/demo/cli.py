"""Starts a four-rank worker, sends the same conversations by round robin and by cache, and then keeps serving."""

import argparse
import contextlib
import importlib.util
import json
import shlex
import signal
import statistics
import sys

import httpx
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from coordinator.demo.conversations import Turn, converse, turn_count
from coordinator.demo.launch import Server, free_ports, is_free, local_url, start_coordinator, start_worker
from engine_adapters.extras import install_advice

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 4
USERS = 4
REAL_LOG_LINES = 24
TIMED_LOG_LINES = 300
"""Modelled ranks prefill as fast as an accelerator, so they are given longer prompts."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timed", action="store_true", help="model the compute; needs neither torch nor weights")
    parser.add_argument("--model", default=MODEL, metavar="NAME_OR_DIR", help="default: %(default)s")
    parser.add_argument("--port", type=_unused_port, help="default: 8080, or a free port if that is taken")
    parser.add_argument("--admin-port", type=_unused_port, help="default: 8081, or a free port if that is taken")
    parser.add_argument("--exit", action="store_true", help="stop after the comparison")


def _unused_port(text: str) -> int:
    """Checked before the ranks start, which can take minutes."""
    if not (text.isdecimal() and 1 <= int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"expected a port from 1 to 65535, not {text!r}")
    if not is_free(int(text)):
        raise argparse.ArgumentTypeError(f"port {text} is in use, or closed to this user")
    return int(text)


def run(args: argparse.Namespace) -> int:
    if not args.timed and importlib.util.find_spec("torch") is None:
        print(f"real workers need torch; pass --timed, or {install_advice('worker')}", file=sys.stderr)
        return 2
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.ExitStack() as running:
            return _demonstrate(args, running, Console(highlight=False, markup=False))
    except KeyboardInterrupt:
        return 0
    except (RuntimeError, httpx.HTTPError) as error:
        print(f"the demo failed: {error}", file=sys.stderr)
        return 1


def _demonstrate(args: argparse.Namespace, running: contextlib.ExitStack, console: Console) -> int:
    port = args.port or (8080 if is_free(8080) else free_ports())
    admin_port = args.admin_port or (8081 if is_free(8081) else free_ports())
    worker_port = free_ports()
    engine_url = local_url(worker_port)
    backend = ("--backend", "timed") if args.timed else ("--max-model-len", 2048, "--num-blocks", 192)
    console.print(f"Starting {RANKS} ranks of {args.model}" + (" with modelled compute" if args.timed else ""))
    flags = ("--model", args.model, "--served-model-name", "demo", "--dp-size", RANKS, "--block-size", 32, *backend)
    running.enter_context(start_worker(worker_port, *flags, timeout_seconds=1800))

    def measure(policy: str, on_port: int) -> list[Turn]:
        httpx.post(f"{engine_url}/reset_prefix_cache", trust_env=False).raise_for_status()
        with Progress(console=console, transient=True) as progress:
            task = progress.add_task(policy, total=turn_count(USERS))
            lines = TIMED_LOG_LINES if args.timed else REAL_LOG_LINES
            return converse(local_url(on_port), "demo", USERS, lines, lambda: progress.advance(task))

    console.print(f"Sending {USERS} conversations by round robin")
    with start_coordinator(other_port := free_ports(), free_ports(), "--engine", engine_url, "--policy", "round_robin"):
        results = {"round robin": measure("round robin", other_port)}
    console.print("Sending them again, from empty caches, by the default policy")
    coordinator = running.enter_context(start_coordinator(port, admin_port, "--engine", engine_url))
    results["kv-coordinator"] = measure("kv-coordinator", port)
    console.print(_table(results, args.timed))
    return 0 if args.exit else _keep_serving(coordinator, port, admin_port)


def _table(results: dict[str, list[Turn]], timed: bool) -> Table:
    table = Table("Routing", "Hit rate", "Mean first token", "Median first token")
    table.caption = "Compute is modelled." if timed else "Measured on this machine."
    for name, turns in results.items():
        hit_rate = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
        waits = [turn.first_token_seconds * 1000 for turn in turns]
        table.add_row(name, f"{hit_rate:.0%}", f"{statistics.mean(waits):.0f} ms", f"{statistics.median(waits):.0f} ms")
    return table


def _keep_serving(coordinator: Server, port: int, admin_port: int) -> int:
    body = json.dumps({"model": "demo", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32})
    chat_url = f"{local_url(port)}/v1/chat/completions"
    print(
        f"\nStatus page: {local_url(admin_port)}/\n"
        f"Try: curl -i {chat_url} -H 'content-type: application/json' -d {shlex.quote(body)}\n"
        "Serving until Ctrl-C.",
        flush=True,
    )
    coordinator.process.wait()
    raise RuntimeError(f"the coordinator stopped:\n{coordinator.output()[-2000:]}")
