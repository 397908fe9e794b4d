import random

import pytest

from engine_adapters.npu_worker.kv import TransferError
from engine_adapters.npu_worker.kv.frames import TransferRequest
from engine_adapters.npu_worker.kv.leases import LeaseBook

LAYERS = 2


@pytest.mark.parametrize("seed", range(40))
def test_no_cache_or_key_leaks_and_none_is_freed_while_in_use(seed):
    rng, book, now = random.Random(seed), LeaseBook(), 0.0
    caches, owned, freed = [], set(), set()
    live, claims, written = set(), [], {}

    def take_news():
        ended, released = book.take_news()
        for lease in ended:
            live.remove(lease)
            assert all(claim.lease is not lease for claim in claims)
            if lease.outcome == "filled":
                assert sorted(written[lease]) == [(layer, block) for layer in range(LAYERS) for block in lease.blocks]
            if lease.outcome == "expired":
                assert now >= lease.deadline
        assert freed.isdisjoint(released)
        freed.update(released)
        assert freed == set(caches) - owned - {lease.cache for lease in live}

    def settle(moved):
        claim = claims.pop(rng.randrange(len(claims)))
        if moved:
            written[claim.lease] += [(layer, block) for layer in claim.layers for block in claim.blocks]
        book.settle(claim, moved, rng.random() < 0.2, now)

    for _ in range(500):
        now += rng.random()
        key = rng.choice("abcd")
        action = rng.choices(["add", "disown", "grant", "claim", "settle", "remove", "expire"], [1, 1, 4, 9, 7, 1, 2])[
            0
        ]
        try:
            if action == "add":
                caches.append(len(caches))
                owned.add(caches[-1])
                book.add(caches[-1])
            elif action == "disown" and owned:
                book.disown(owned.pop())
            elif action == "grant" and owned:
                kind, blocks = rng.choice(["offer", "share", "expect"]), range(10, 10 + rng.randint(0, 2))
                lease = book.grant(key, kind, rng.choice(sorted(owned)), blocks, LAYERS, rng.uniform(1, 40), now)
                live.add(lease)
                written[lease] = []
            elif action == "claim":
                write, first, count = rng.random() < 0.5, rng.randint(0, 1), rng.randint(0, 2)
                request = TransferRequest(key, write, first, count, rng.choice([None, 0, 1]), rng.randint(1, 2), 1.0)
                claim = book.claim(request, now)
                assert write == (claim.lease.kind == "expect") and claim.lease.outcome is None
                assert list(claim.blocks) == list(range(10 + first, 10 + first + count))
                assert set(claim.blocks) <= set(claim.lease.blocks) and claim.layers.stop <= LAYERS
                claims.append(claim)
            elif action == "settle" and claims:
                settle(rng.random() < 0.8)
            elif action == "remove":
                book.remove(key)
            elif action == "expire":
                book.expire(now)
        except TransferError:
            pass
        take_news()

    while claims:
        settle(False)
    while owned:
        book.disown(owned.pop())
    now += 100
    book.expire(now)
    take_news()
    assert not live and not book.keys and not book.references and freed == set(caches)


def test_a_pull_renews_a_shared_prefix_and_a_transfer_holds_off_expiry():
    book = LeaseBook()
    book.add("pool")
    lease = book.grant("prefix", "share", "pool", [0], 1, seconds=10, now=0)
    claim = book.claim(TransferRequest("prefix", False, 0, 1, None, 1, 60.0), now=9)
    book.expire(20)
    book.settle(claim, moved=True, keep=False, now=20)
    book.expire(29)
    assert lease.outcome is None
    book.expire(30)
    assert lease.outcome == "expired"
