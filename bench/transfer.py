"""KV transfer over the built-in TCP transport, beside a bare socket copy of as many bytes between two processes.

The bare copy is one `sendall` and one `recv_into` of one contiguous buffer. The transfers move shuffled blocks
of every layer's K and V, and include the request and its acknowledgements. Each round times all three in turn.
"""

import argparse
import multiprocessing
import random
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from engine_adapters.npu_worker.kv import KvManager, Layout

TARGET = 0.7
LAYERS = 16
TIMEOUT_SECONDS = 120.0
SHAPES = {
    "SmolLM2-135M, float32, block 16": Layout("bench", "float32", 16, 3, 64),
    "SmolLM2-135M, float32, block 128": Layout("bench", "float32", 128, 3, 64),
    "Llama-3-8B, float16, block 128": Layout("bench", "float16", 128, 8, 128),
}


def piece_bytes(layout: Layout) -> int:
    return layout.block_size * layout.kv_heads * layout.head_dim * np.dtype(layout.dtype).itemsize


def make_pool(
    layout: Layout, blocks: int, seed: int
) -> tuple[NDArray[np.uint8], list[int], list[tuple[object, object]]]:
    """Random bytes, a shuffled order of the blocks, and the same bytes as each layer's K and V."""
    raw = np.random.default_rng(seed).integers(0, 256, (LAYERS, 2, blocks, piece_bytes(layout)), np.uint8)
    shaped = raw.view(layout.dtype).reshape(LAYERS, 2, blocks, layout.block_size, layout.kv_heads, layout.head_dim)
    return raw, random.Random(seed).sample(range(blocks), blocks), [(key, value) for key, value in shaped]


def prefill(layout: Layout, blocks: int, orders: Connection, bare_port: int) -> None:
    raw, order, layers = make_pool(layout, blocks, seed=1)
    with KvManager(layout) as manager, socket.create_connection(("127.0.0.1", bare_port)) as bare:
        cache = manager.adopt(layers)
        manager.share("prompt", cache, order, seconds=3600)
        orders.send(manager.address)
        while (command := orders.recv()) is not None:
            if command == "bare":
                bare.sendall(raw.data)
            else:
                push = manager.push(command, "prompt", cache, order)
                push.layer_ready(LAYERS - 1)
                push.wait()


def measure(layout: Layout, total_bytes: int, seconds: float) -> dict[str, list[float]]:
    """GB/s in each round, by way of moving."""
    blocks = max(1, total_bytes // (2 * LAYERS * piece_bytes(layout)))
    raw, order, layers = make_pool(layout, blocks, seed=2)
    context = multiprocessing.get_context("spawn")
    orders, theirs = context.Pipe()
    with KvManager(layout) as manager, socket.create_server(("127.0.0.1", 0)) as listener:
        other = context.Process(target=prefill, args=(layout, blocks, theirs, listener.getsockname()[1]), daemon=True)
        other.start()
        listener.settimeout(TIMEOUT_SECONDS)
        bare, _ = listener.accept()
        peer, cache = orders.recv(), manager.adopt(layers)

        def copy() -> None:
            orders.send("bare")
            rest = raw.reshape(-1).data
            while rest:
                received = bare.recv_into(rest, 0, socket.MSG_WAITALL)
                if not received:
                    raise SystemExit("the sending process died")
                rest = rest[received:]

        def pull() -> None:
            manager.pull(peer, "prompt", cache, order, timeout_seconds=TIMEOUT_SECONDS).wait()

        def push() -> None:
            filled = manager.expect("prompt", cache, order)
            orders.send(manager.address)
            filled.result(TIMEOUT_SECONDS)

        ways: dict[str, Callable[[], None]] = {"bare": copy, "pull": pull, "push": push}
        sent, sent_order, _ = make_pool(layout, blocks, seed=1)
        for name, way in ways.items():
            raw[:] = 0
            way()
            if not np.array_equal(*((raw, sent) if name == "bare" else (raw[:, :, order], sent[:, :, sent_order]))):
                raise SystemExit(f"{name} delivered the wrong bytes")

        speeds: dict[str, list[float]] = {name: [] for name in ways}
        deadline = time.monotonic() + seconds
        while not speeds["bare"] or time.monotonic() < deadline:
            for name in random.sample(list(ways), len(ways)):
                start = time.perf_counter()
                ways[name]()
                speeds[name].append(raw.nbytes / (time.perf_counter() - start) / 1e9)
        orders.send(None)
        other.join(TIMEOUT_SECONDS)
        bare.close()
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=128, help="moved by each transfer")
    parser.add_argument("--seconds", type=float, default=7.0, help="for each shape")
    arguments = parser.parse_args()
    columns = ("Blocks shaped as", "KiB a piece", "Rounds", "Bare GB/s", "Pull / bare", "Push / bare")
    table = Table(*columns, title=f"Medians over rounds; the target is {TARGET}")
    for name, layout in SHAPES.items():
        speeds = measure(layout, arguments.mebibytes << 20, arguments.seconds)
        bare = speeds["bare"]
        ratios = [np.median(np.divide(speeds[way], bare)) for way in ("pull", "push")]
        figures = [f"{figure:.2f}" for figure in (statistics.median(bare), *ratios)]
        table.add_row(name, str(piece_bytes(layout) >> 10), str(len(bare)), *figures)
    Console().print(table)


if __name__ == "__main__":
    main()
