import argparse
import gc
import multiprocessing

import uvloop

from bench.scale.core import report_core
from bench.scale.engines import run_engines
from bench.scale.process import report_process
from bench.scale.short_requests import report_short_requests


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench.scale",
        description="Measures the conductor on a synthetic fleet. Other flags are passed to kv-conductor.",
    )
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--blocks", type=int, default=10_000_000, help="held by all ranks together")
    parser.add_argument("--block-size", type=int, default=16, help="in tokens; small blocks are the harder case")
    parser.add_argument("--only", choices=("core", "process"))
    arguments, flags = parser.parse_known_args()
    size = (arguments.ranks, -(-arguments.blocks // arguments.ranks), arguments.block_size)
    if size[1] < 1000:
        parser.error("each rank needs at least 1,000 blocks")
    print("{} ranks, each with {:,} blocks of {} tokens".format(*size), flush=True)
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    engines = spawn.Process(target=run_engines, args=(theirs, *size), daemon=True)
    if arguments.only != "core":
        engines.start()
        theirs.close()
    if arguments.only != "process":
        report_short_requests()
        report_core(*size)
    if arguments.only != "core":
        gc.collect()
        gc.freeze()
        uvloop.run(report_process(ours, arguments.block_size, flags))


if __name__ == "__main__":
    main()
