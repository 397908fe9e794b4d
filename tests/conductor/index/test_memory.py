import asyncio
import gc
import sys

import psutil

from coordinator.conductor.index.index import Index
from engine_adapters.events import Removed, Stored
from tests.conductor.rig import demand, instance, prompt, until


def allocations():
    gc.collect()
    return sys.getallocatedblocks()


def test_a_million_blocks_and_a_thousand_instances_leave_nothing():
    index = Index()

    def churn(number):
        name, tokens = f"e{number}", list(range(1000 * number, 1000 * number + 1000))
        index.set_fleet([instance(name, model=f"m{number}", block_size=1)])
        index.apply((name, 0), [Stored(tokens, None, tokens, 1, salt=name)], 0.0)
        index.apply((name, 0), [Removed(tokens[: number % 2 * 500 - 1000 : -1])], 0.0)
        index.set_fleet([])

    churn(0)
    before = allocations()
    for number in range(1000):
        churn(number)
    assert allocations() - before < 500
    assert (index.tree.roots, index.ranks, len(index.by_slot)) == ({}, {}, 1)


def test_a_discarded_index_is_freed_although_the_collector_cannot_see_its_runs():
    before = allocations()
    index = Index()
    index.set_fleet([instance(block_size=1)])
    for n in range(5000):
        index.apply(("e", 0), [Stored([2 * n, 2 * n + 1], 2 * n - 2 if n else None, [n, 1 << 20], 1)], 0.0)
    del index
    assert allocations() - before < 500


async def test_instances_that_join_and_leave_give_back_their_files_tasks_and_memory(conductors, engines):
    engine, client = engines(), await conductors()

    async def churn(first):
        await client.set_fleet(*(instance(f"e{n}", sources=[engine.source]) for n in range(first, first + 50)))
        await until(client.states, ["live"] * 50)
        await client.set_fleet()
        await engine.heard(0)

    await client.place(1, demand(prompt(1, 1)))
    await churn(0)
    await asyncio.sleep(0.3)
    files, tasks = psutil.Process().num_fds(), len(asyncio.all_tasks())
    grown = []
    for start in (50, 350):
        before = allocations()
        for first in range(start, start + 300, 50):
            await churn(first)
        await until(lambda: psutil.Process().num_fds() <= files and len(asyncio.all_tasks()) <= tasks)
        grown.append(allocations() - before)
    # A leak shows in both rounds; a bounded table that is still filling, or another test's thread, in one.
    assert min(grown) < 1500
