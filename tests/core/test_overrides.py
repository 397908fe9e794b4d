import random

import msgspec
import pytest

from coordinator.core import overrides as module
from coordinator.core.overrides import CORDON, DRAIN, Override, Overrides


def sent(source):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(source.entries()), type=list[Override])


@pytest.mark.parametrize("seed", range(20))
def test_copies_agree_whatever_their_clocks_and_the_order_in_which_they_meet(seed):
    draw, copies = random.Random(seed), [Overrides() for _ in range(3)]
    for _ in range(60):
        one, other = draw.sample(copies, 2)
        if draw.random() < 0.5:
            one.merge(sent(other))
        else:
            target, value = draw.choice("ab"), draw.choice([None, 1.0, 2.0])
            one.set(DRAIN, target, value, now=float(draw.randrange(5)))
            assert one.get(DRAIN, target, float) == value
    for one, other in [(0, 1), (0, 2), (1, 0), (2, 0)]:
        copies[one].merge(sent(copies[other]))
    assert len({tuple(each.get(DRAIN, target, float) for target in "ab") for each in copies}) == 1
    assert not copies[0].merge(sent(copies[1]))


def test_withdrawing_spares_a_later_change_that_is_on_its_way():
    ours, theirs = Overrides(), Overrides()
    ours.set(CORDON, "a", True, 1.0)
    theirs.set(CORDON, "a", True, 2.0)
    ours.withdraw(CORDON, "a")
    assert ours.get(CORDON, "a", bool) is None
    ours.merge(sent(theirs))
    assert ours.get(CORDON, "a", bool)


def test_a_full_table_drops_withdrawn_entries_first(monkeypatch):
    monkeypatch.setattr(module, "MAX_OVERRIDES", 2)
    table = Overrides()
    for now, (target, value) in enumerate([("a", True), ("b", None), ("c", True)]):
        table.set(CORDON, target, value, float(now))
    assert [entry.target for entry in table.entries()] == ["a", "c"]
