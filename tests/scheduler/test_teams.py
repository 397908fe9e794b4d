"""Fair queueing between teams."""

import random
from collections import Counter

import pytest

from coordinator.config.schema import Scheduling
from coordinator.core.placement import Placement, TeamQueue
from coordinator.scheduler.queue.dispatcher import MAX_TEAMS
from tests.scheduler.rig import Rig, demand, fresh, instance
from tests.scheduler.teams import Teams, chats, unseen
from tests.scheduler.test_admission import decoding, report
from tests.scheduler.test_fleets import ranks
from tests.scheduler.test_queue import busy, drain

RANK = ("a", 0)


def queue(rig, team, count, blocks=100, **fields):
    return [rig.place(demand(fresh(blocks), team=team, **fields), (team, number)) for number in range(count)]


def test_priority_goes_before_fairness():
    rig = busy()
    queue(rig, "batch", 3, priority=1, share=100)
    queue(rig, "chat", 3)
    assert [team for team, _ in drain(rig)] == ["chat"] * 3 + ["batch"] * 3


def test_a_team_that_caches_well_gets_more_requests_for_the_same_share():
    rig, history = busy(), fresh(75)
    rig.store(RANK, history)
    queue(rig, "cold", 4)
    for number in range(16):
        rig.place(demand(history + fresh(25), team="warm"), ("warm", number))
    assert Counter(team for team, _ in drain(rig)[:10])["warm"] in (7, 8)


def test_a_full_queue_sheds_from_the_team_furthest_over_its_share():
    rig = busy(max_queue_length=9)
    queue(rig, "large", 6, share=3)
    queue(rig, "small", 3)
    assert queue(rig, "new", 1) == [None]
    assert {key: answer.cause for key, answer in rig.poll().items()} == {("small", 2): "queue_full"}
    assert rig.place(demand(fresh(1), team="small")).cause == "queue_full"


def test_a_wait_that_is_predicted_to_be_too_long_is_refused_at_once_and_only_for_the_team_that_causes_it():
    rig = decoding(Rig(instance("a", max_running=10)), 10)
    report(rig, 10, 0, after_seconds=10)
    queue(rig, "flood", 30, blocks=1)
    refusal = rig.place(demand([], team="flood", priority=1, max_wait_seconds=5))
    assert refusal.cause == "wait_too_long"
    # A place comes free each second, so 31 seconds' worth is ahead.
    assert 26 <= refusal.retry_after_seconds <= 31
    assert rig.place(demand([], team="light", max_wait_seconds=5), "light") is None
    rig.now += 4.9
    assert rig.poll() == {}
    assert rig.scheduler.next_poll() <= rig.now + 0.11
    rig.now += 0.2
    assert {key: answer.cause for key, answer in rig.poll().items()} == {"light": "wait_too_long"}


def test_a_running_prefill_counts_towards_a_requests_own_limit():
    rig = busy()
    assert rig.place(demand(fresh(10), max_wait_seconds=5)).cause == "wait_too_long"
    assert rig.place(demand(fresh(10), max_wait_seconds=20)) is None


def test_the_queue_is_reported_by_team():
    rig = decoding(Rig(instance("a", max_running=2)), 2, team="batch", share=2)
    queue(rig, "batch", 3, share=2)
    rig.now += 5
    queue(rig, "chat", 1, priority=-1)
    rig.now += 1
    assert rig.scheduler.teams(rig.now) == [
        TeamQueue("m", "chat", -1, 1, 1, 0, 1),
        TeamQueue("m", "batch", 0, 2, 3, 2, 6),
    ]


def test_the_number_of_lines_is_bounded():
    rig = busy(max_queue_seconds=1000)
    for number in range(MAX_TEAMS + 20):
        queue(rig, str(number), 1, blocks=1)
    assert sum(team.queued > 0 for team in rig.scheduler.teams(rig.now)) == MAX_TEAMS + 1


@pytest.mark.parametrize("seed", range(10))
def test_any_history_answers_each_request_once_and_leaves_no_account(seed):
    draw = random.Random(seed)
    everyone = [instance("a", 2, max_running=3), instance("b", max_running=1)]
    if seed % 2:
        everyone += [instance("p", 2, role="prefill"), instance("d", 2, role="decode", max_running=2)]
    rig, teams, queued, running = Rig(everyone[0], max_queue_length=30).learn(), {}, set(), set()
    for key in range(500):
        action, some = draw.choices(range(5), (40, 20, 25, 10, 2))[0], draw.choice([*running, *queued, -1])
        answers = {}
        if action == 0:
            teams[key], limit = draw.choice("xxxyz"), draw.choice([None, None, 5])
            fields = {"team": teams[key], "priority": draw.randint(0, 1), "share": draw.randint(1, 3)}
            answers[key] = rig.place(demand(fresh(draw.randint(0, 60)), max_wait_seconds=limit, **fields), key)
            queued.add(key)
        elif action == 1:
            rig.first_token(some)
        elif action == 2:
            rig.release(some, draw.random() < 0.8)
            queued, running = queued - {some}, running - {some}
        elif action == 3:
            rig.now += draw.expovariate(1)
        else:
            rig.set_fleet(*(each for each in everyone if draw.random() < 0.8))
        for answered, answer in [*answers.items(), *rig.poll().items()]:
            if answer is not None:
                queued.remove(answered)
                running |= {answered} if isinstance(answer, Placement) else set()
        for keys, field in ((queued, "queued"), (running, "running")):
            reported = Counter(each.team for each in rig.scheduler.teams(rig.now) for _ in range(getattr(each, field)))
            assert reported == Counter(teams[each] for each in keys)
    for key in queued | running:
        rig.release(key)
    lines = rig.scheduler._queue
    assert (lines.shares.pools, list(lines.team_lines()), rig.scheduler._ledger.table.full_ranks) == ({}, [], 0)


@pytest.mark.parametrize(
    ("clients", "requests", "allowed"),
    [(60, unseen(8), 0.43), (50, unseen(1), 0.25), (60, unseen(1, 200, 600), 8.6 / 16)],
    ids=["long prompts", "short prompts", "long replies"],
)
def test_a_light_team_waits_for_one_step_or_one_place_beside_a_flood(clients, requests, allowed):
    fleet = Teams(ranks(2, max_sequences=8)).add("light", 1, unseen(6), pause=0.5)
    alone = fleet.play(0, 10).median_wait("light")
    assert fleet.add("flood", clients, requests, start=10).play(25, 40).median_wait("light") < alone + allowed


@pytest.mark.parametrize("requests", [unseen(1, 50, 150), chats(8, 6)], ids=["long replies", "conversations"])
def test_saturating_teams_get_their_shares_and_together_as_much_as_with_no_keys(requests):
    def play(**no_keys):
        fleet = Teams(ranks(2, max_sequences=8, cache_blocks=2000))
        fleet.add("3", 30, requests, start=10, share=3, **no_keys).add("1", 30, requests, start=10, **no_keys)
        return fleet.add("first", 1, requests, pause=1, team="").play(30, 60 if no_keys else 120)

    def work(answers):
        return sum(answer.prompt_tokens - answer.cached_tokens for answer in answers)

    fair, plain = play(), play(team="")
    assert work(fair.served("3")) / work(fair.served("1")) == pytest.approx(3, rel=0.1)
    assert len(fair.served()) / 2 > 0.95 * len(plain.served())


def test_short_replies_get_as_many_places_as_long_ones():
    fleet = Teams(ranks(2, max_sequences=8)).add("long", 30, unseen(1, 300, 500)).add("short", 30, unseen(1, 75, 125))
    fleet.play(30, 80)
    assert len(fleet.served("short")) / len(fleet.served("long")) == pytest.approx(3.4, rel=0.15)


def test_an_idle_team_banks_nothing():
    fleet = Teams(ranks(2)).add("early", 10, unseen(8)).add("late", 10, unseen(8), start=60).play(60, 10)
    assert len(fleet.served("late")) == pytest.approx(len(fleet.served("early")), abs=4)


def test_fairness_does_not_empty_the_caches_under_overload():
    def turns(names):
        fleet = Teams(ranks(2, cache_blocks=400), scheduling=Scheduling(max_queue_seconds=1000))
        for number in range(50):
            fleet.add("agents", 1, chats(40, 12), pause=1, team=str(number % names))
        return len(fleet.play(60, 120).served())

    one_team = turns(1)
    assert turns(4) > 0.95 * one_team
    # With a key for each agent, serving the teams in turn would make every request cold: about 0.2 of the turns.
    assert turns(50) > 0.75 * one_team
