import pytest
from msgspec.structs import replace

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import Rank
from coordinator.core.placement import Placement, Refusal
from tests.scheduler.rig import Rig, demand, fresh, instance


def busy(*instances, **settings):
    """Each rank has just been sent ten seconds of prefill, under its own name as the key."""
    rig = Rig(*(instances or [instance("a")]), **settings).learn()
    for rank in rig.index.ranks:
        rig.scheduler.announce(rank, demand(fresh(1000)), Placement(rank, "cold"), False, rig.now)
    return rig


def drain(rig, running=("a", 0)):
    """The order in which a single rank is given the queue."""
    order = [running]
    for key in order:
        rig.now += 1
        rig.first_token(key)
        order += rig.poll()
    return order[1:]


def test_short_prompts_go_first():
    rig = busy()
    assert [rig.place(demand(fresh(blocks)), blocks) for blocks in (300, 100, 200)] == [None] * 3
    assert (rig.load(("a", 0)).queued, rig.load(("a", 0)).backlog_seconds) == (3, pytest.approx(16, rel=0.2))
    assert drain(rig) == [100, 200, 300]


def test_priority_goes_before_length():
    rig = busy()
    rig.place(demand(fresh(100)), "short")
    rig.place(demand(fresh(300), priority=-1), "urgent")
    assert drain(rig) == ["urgent", "short"]


def test_a_long_prompt_does_not_starve_among_endless_short_ones():
    rig, running = busy(), ("a", 0)
    rig.place(demand(fresh(500)), "long")
    for number in range(60):
        rig.place(demand(fresh(100)), number)
        rig.now += 1
        rig.first_token(running)
        ((running, placement),) = rig.poll().items()
        if running == "long":
            break
    assert running == "long"
    assert 30 < placement.queued_seconds < 50


def test_the_next_prefill_is_sent_just_before_the_rank_runs_dry():
    rig = busy()
    dry = rig.now + rig.load(("a", 0)).backlog_seconds
    rig.place(demand(fresh(100)), "next")
    while not rig.poll():
        rig.now = rig.scheduler.next_poll()
    assert 0.02 < dry - rig.now < 0.2


def test_a_rank_that_never_answers_is_fed_slowly_but_not_blocked():
    rig = busy()
    for key in range(3):
        rig.place(demand(fresh(50)), key)
    started, sent = rig.now, []
    while rig.scheduler.queue_length:
        sent += [rig.now - started for answer in rig.poll().values() if isinstance(answer, Placement)]
        rig.now = rig.scheduler.next_poll() or rig.now
    assert len(sent) == 3
    assert 15 < sent[-1] < 60


@pytest.mark.parametrize("fleet", [instance("a", 2, version="0.10.0"), instance("a")], ids=["folded", "unlearnt"])
def test_nothing_is_held_without_a_known_rank_and_speed(fleet):
    rig = Rig(fleet).learn() if len(fleet.ranks) > 1 else Rig(fleet)
    assert all(isinstance(rig.place(demand(fresh(100))), Placement) for _ in range(200))


def test_nothing_is_held_where_the_end_of_prefill_would_never_show():
    rig = busy(replace(instance("a"), ranks=(Rank(0, 0),)))
    rig.index.drop(("a", 0))
    rig.set_fleet(replace(instance("a"), ranks=(Rank(0, 0),), url="restarted"))
    assert rig.place(demand(fresh(100), streamed=False)) is not None
    assert rig.place(demand(fresh(100), streamed=True)) is None


def test_a_waiter_leaves_a_stalled_rank_for_an_idle_one():
    rig, prefix = Rig(instance("a", 2)).learn(), fresh(200)
    rig.store(("a", 0), prefix)
    for key in range(2):
        rig.scheduler.announce(key, demand(fresh(500)), Placement(("a", 0), "cold"), False, rig.now)
    assert rig.place(demand(prefix + fresh(50)), "key") is None
    while not (answers := rig.poll()):
        rig.now = rig.scheduler.next_poll()
    assert answers["key"].rank == ("a", 1)
    assert answers["key"].queued_seconds < 60


def test_a_burst_of_short_prompts_fills_a_batch_at_once():
    rig = Rig(instance("a")).learn()
    assert all(rig.place(demand([], 20)) for _ in range(64))


def test_a_waiter_moves_to_a_rank_that_falls_idle_unless_its_cache_is_worth_the_wait():
    rig, prefix = busy(instance("a", 2)), fresh(500)
    rig.store(("a", 0), prefix)
    rig.place(demand(prefix + fresh(20)), "hit")
    for key in ("cold", "also cold"):
        rig.place(demand(fresh(200)), key)
    assert [rig.load(("a", rank)).queued for rank in (0, 1)] == [2, 1]
    moved, running = {}, ("a", 1)
    for _ in range(3):
        rig.release(running, succeeded=False)
        moved |= rig.poll()
        running = list(moved)[-1]
    assert {key: placement.rank for key, placement in moved.items()} == {"cold": ("a", 1), "also cold": ("a", 1)}


def test_queued_requests_with_one_new_prefix_share_its_prefill():
    rig, prefix = busy(instance("a", 3)), fresh(500)
    for key in range(6):
        rig.place(demand(prefix + fresh(1)), key)
    placed = {}
    while rig.scheduler.queue_length:
        rig.now += 1
        for key in [*rig.index.ranks, *placed]:
            rig.first_token(key)
        placed |= rig.poll()
    assert sorted(each.cached_tokens for each in placed.values()) == [0] + [50_000] * 5


def test_a_full_queue_refuses_the_least_urgent():
    rig = busy(max_queue_length=1)
    assert rig.place(demand(fresh(100)), "first") is None
    refusal = rig.place(demand(fresh(50)), "second")
    assert refusal.cause == "queue_full"
    assert 10 < refusal.retry_after_seconds < 25
    assert rig.place(demand(fresh(100), priority=-1), "urgent") is None
    assert {key: answer.cause for key, answer in rig.poll().items()} == {"first": "queue_full"}


def test_a_wait_is_bounded():
    rig = busy(max_queue_seconds=2)
    rig.place(demand(fresh(100)), "key")
    assert rig.poll() == {}
    assert rig.scheduler.next_poll() == rig.now + 2
    rig.now += 2
    assert rig.poll()["key"].cause == "queue_timeout"


def test_a_client_that_leaves_the_queue_leaves_nothing():
    rig = busy()
    before = rig.load(("a", 0))
    rig.place(demand(fresh(100)), "key")
    rig.release("key", succeeded=False)
    assert (rig.load(("a", 0)), rig.scheduler.next_poll(), drain(rig)) == (before, None, [])


def test_waiters_follow_changes_of_fleet_and_policy():
    rig = busy()
    rig.place(demand(fresh(100)), "joined")
    rig.set_fleet(instance("a"), instance("b"))
    assert rig.poll()["joined"].rank == ("b", 0)
    rig.place(demand(fresh(100)), "stranded")
    rig.set_fleet(instance("a", state="down"))
    assert rig.poll() == {"stranded": Refusal("no_instance")}
    rig.set_fleet(instance("a"))
    assert rig.place(demand(fresh(100)), "reloaded") is None
    rig.scheduler.configure(Scheduling(policy="round_robin"))
    assert rig.poll()["reloaded"].reason == "round_robin"
