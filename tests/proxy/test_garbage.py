from types import SimpleNamespace

from coordinator.proxy import garbage


def test_a_full_collection_waits_for_few_open_bodies_but_not_for_ever(monkeypatch):
    collected, counts = [], [0, 0, 0]
    monkeypatch.setattr(garbage, "gc", SimpleNamespace(get_count=lambda: counts, collect=lambda: collected.append(now)))
    collections = garbage.FullCollections()
    many = 1 << 30
    for now, counts[2], held_bytes in [
        (0, 9, 0),
        (1, 10, many),
        (2, 10, 0),
        (3, 10, many),
        (302, 50, many),
        (303, 50, many),
    ]:
        collections.tick(now, held_bytes)
    assert collected == [2, 303]
