import asyncio

from coordinator.routing.model_search import ModelSearch


async def test_unknown_names_share_one_search_and_are_not_held_just_after_it():
    search, asked = ModelSearch(), []
    search.ask = lambda: asked.append(True)
    held = [asyncio.create_task(search.wait()) for _ in range(100)]
    await asyncio.sleep(0)
    assert not any(task.done() for task in held)
    assert len(asked) == 2, "one search for the first, and one more for those that came while it ran"
    search.done()
    await asyncio.gather(*held)
    later = [asyncio.create_task(search.wait()) for _ in range(100)]
    await asyncio.sleep(0)
    assert all(task.done() for task in later)
    assert len(asked) == 3
