import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from coordinator.config.schema import Scheduling
from coordinator.core.fleet import Rank
from coordinator.core.placement import Outcome, Placement, Slice, SliceStatus
from coordinator.scheduler.slices.health import FIRST_PAUSE_SECONDS, STRIKES
from coordinator.scheduler.slices.size import MAX_SLICES
from coordinator.simulate.simulation import Scenario, Simulation
from coordinator.simulate.trace import TraceRequest
from tests.scheduler import test_fleets as fleets
from tests.scheduler.rig import BASE_SECONDS, BLOCK, TOKEN_SECONDS, Rig, demand, fresh, instance

RANK = ("a", 0)


def long(blocks=500, **fields):
    return demand(fresh(blocks) if isinstance(blocks, int) else blocks, sliceable=True, **fields)


def next_answer(rig, key="long"):
    while key not in (answers := rig.poll()):
        rig.now = max(rig.scheduler.next_poll(), rig.now)
    return answers[key]


def play(rig, blocks, outcome=lambda cached: Outcome(True, cached), **fields):
    """Serves one prompt alone, a slice at a time. Returns the slices' ends and the placement."""
    ends, answer = [0], rig.place(long(blocks, **fields), "long")
    while not isinstance(answer := answer or next_answer(rig), Placement):
        rig.now += BASE_SECONDS + TOKEN_SECONDS * (answer.tokens - ends[-1])
        if outcome(ends[-1]).succeeded:
            rig.store(answer.rank, blocks[: answer.tokens // BLOCK])
        rig.scheduler.slice_done("long", answer, outcome(ends[-1]), rig.now)
        ends.append(answer.tokens)
        answer = None
    rig.store(answer.rank, blocks)
    rig.release("long")
    return ends[1:], answer


def test_the_placement_describes_the_request_as_it_was_before_its_slices():
    ends, placement = play(Rig(instance("a")).learn(), fresh(500))
    assert len(ends) > 3
    assert ends == sorted({end // BLOCK * BLOCK for end in ends})
    assert placement.cached_tokens == placement.sliced_tokens == ends[-1] < 50_000
    assert (placement.reason, placement.miss_cause, placement.candidates[0].cached_tokens) == ("cold", "new_prefix", 0)
    assert placement.queued_seconds < 0.3


@pytest.mark.parametrize(("step_tokens", "size"), [(None, 4100), (1500, 4500), (9000, 9000), (200_000, 4100)])
def test_slices_fill_the_engines_steps(step_tokens, size):
    ends, _ = play(Rig(instance("a", step_tokens=step_tokens)).learn(), fresh(500))
    assert ends[:2] == [size, 2 * size]


def test_a_hit_is_not_counted_as_sliced():
    rig, prefix = Rig(instance("a")).learn(), fresh(300)
    rig.store(RANK, prefix)
    ends, placement = play(rig, prefix + fresh(200), outcome=lambda _: Outcome(True))
    assert ends[0] > 30_000
    assert (placement.reason, placement.cached_tokens - placement.sliced_tokens) == ("cache_hit", 30_000)


def test_prefills_of_a_few_milliseconds_are_neither_sliced_nor_held():
    rig = Rig(instance("a"))
    for blocks in (1, 30, 5, 100, 2, 50, 10, 200) * 2:
        rig.serve(fresh(blocks), lambda _, new_tokens: 2e-5 + 1e-6 * new_tokens)
    assert [type(rig.place(long(30))) for _ in range(4)] == [Placement] * 4


def test_short_prompts_are_not_sent_one_at_a_time_where_the_fixed_time_seems_to_be_nothing():
    rig = Rig(instance("a"))
    for blocks in (1, 30, 5, 100, 2, 50, 10, 200) * 2:
        rig.serve(fresh(blocks), lambda _, new_tokens: 2.5e-5 * new_tokens)
    assert [type(rig.place(long(3))) for _ in range(4)] == [Placement] * 4


def test_a_million_tokens_are_sent_only_a_few_times_over():
    ends, _ = play(Rig(instance("a")).learn(), fresh(10_000))
    assert 5 < len(ends) <= MAX_SLICES
    assert sum(ends) < 5_000_000


@pytest.mark.parametrize(
    ("fleet", "settings", "prompt"),
    [
        ([instance("a")], {}, long(20)),
        ([instance("a")], {}, demand(fresh(500))),
        ([instance("a")], {"slice_prefill": False}, long()),
        ([instance("a")], {"policy": "kv_cache_affinity"}, long()),
        ([instance("a", hybrid=True)], {}, long()),
        ([instance("a", 2, engine="sglang", version="0.5.6")], {}, long(route="generate")),
        ([instance(role, role=role, handoff="bootstrap") for role in ("prefill", "decode")], {}, long()),
    ],
    ids=["short", "ids unknown", "turned off", "no queue", "hybrid", "completions not pinned", "needs a peer"],
)
def test_it_is_sent_whole_where_slices_cannot_help(fleet, settings, prompt):
    assert isinstance(Rig(*fleet, **settings).learn().place(prompt), Placement)


def test_it_is_sent_whole_to_a_rank_without_events():
    rig = Rig(instance("a")).learn()
    rig.index.drop(RANK)
    rig.set_fleet(replace(instance("a"), ranks=(Rank(0, 0),)))
    assert isinstance(rig.place(long()), Placement)


@pytest.mark.parametrize("fleet", [[instance("a")], [instance("a", role="prefill"), instance("d", role="decode")]])
def test_prefill_instances_and_whole_replies_are_sliced(fleet):
    ends, placement = play(Rig(*fleet).learn(), fresh(500), streamed=False)
    assert placement.sliced_tokens == ends[-1]
    assert (placement.decode_rank is None) == (len(fleet) == 1)


@pytest.mark.parametrize(("engine", "overlaps"), [("vllm", True), ("sglang", False)])
def test_slices_overlap_only_where_the_engine_would_not_compute_twice(engine, overlaps):
    rig = Rig(instance("a", engine=engine)).learn()
    rig.place(long(), "long")
    first = next_answer(rig)
    rig.now += TOKEN_SECONDS * first.tokens
    assert bool(rig.poll()) == overlaps
    if not overlaps:
        rig.scheduler.slice_done("long", first, Outcome(True), rig.now)
        assert rig.poll()["long"].tokens > first.tokens


def test_a_slice_that_never_ends_does_not_hold_its_request():
    rig = Rig(instance("a", engine="sglang")).learn()
    rig.place(long(), "long")
    started, _ = rig.now, next_answer(rig)
    assert isinstance(next_answer(rig), Placement)
    assert rig.now - started < 10


def test_a_failed_slice_costs_only_time():
    ends, placement = play(Rig(instance("a")).learn(), fresh(500), outcome=lambda _: Outcome(False))
    assert (len(ends), placement.cached_tokens, placement.sliced_tokens) == (1, 0, 0)


@pytest.mark.parametrize(("outcome", "cause"), [(Outcome(True, 0), "not_reused"), (Outcome(False), "failed")])
def test_an_instance_that_wastes_slices_is_paused_and_tried_again_rarely(outcome, cause):
    rig = Rig(instance("a")).learn()

    def is_sliced():
        return bool(play(rig, fresh(500), outcome=lambda _: outcome)[0])

    assert [is_sliced() for _ in range(STRIKES + 1)] == [True] * STRIKES + [False]
    (status,) = rig.scheduler.slice_statuses(rig.now)
    assert status == SliceStatus("a", status.sent, paused=cause, **{cause: STRIKES})
    rig.now += FIRST_PAUSE_SECONDS
    assert [is_sliced(), is_sliced()] == [True, False]
    rig.now += FIRST_PAUSE_SECONDS
    assert not is_sliced()
    assert rig.index.ranks[RANK].drift.blocks == 0


def test_requests_that_the_engine_refuses_pause_nobody():
    rig = Rig(instance("a")).learn()
    for _ in range(2 * STRIKES):
        rig.place(long(), "long")
        rig.scheduler.slice_done("long", next_answer(rig), Outcome(False), rig.now)
        rig.release("long", succeeded=False)
    assert rig.scheduler.slice_statuses(rig.now) == [SliceStatus("a", sent=2 * STRIKES)]


def test_a_request_that_has_begun_outlasts_the_bounds_of_the_queue():
    rig = Rig(instance("a"), max_queue_length=0, max_queue_seconds=2).learn()
    started = rig.now
    assert play(rig, fresh(1000))[1].sliced_tokens
    assert rig.now - started > 2
    rig.place(long(), "long")
    assert rig.place(long(100, priority=-1)).cause == "queue_full"
    assert isinstance(next_answer(rig), Slice)


def simulate(requests, ranks=1, round_trip_seconds=0.01, slices=True, **engine):
    fleet = fleets.ranks(ranks, **engine)
    simulation = Simulation(Scenario(fleet, fleets.BLOCK, Scheduling(slice_prefill=slices), round_trip_seconds))
    lessons = [TraceRequest(-500 + 10 * at, 500 * size, 1, fresh(size)) for at, size in enumerate((1, 9, 2, 30) * 4)]
    simulation.run([each._replace(arrival_seconds=each.arrival_seconds + 500) for each in lessons + requests])
    return [simulation.answers[len(lessons) + at] for at in range(len(requests))]


@pytest.mark.parametrize("serial_prefill", [True, False])
@pytest.mark.parametrize("round_trip_seconds", [0.004, 0.06])
def test_short_prompts_interrupt_a_long_one_at_little_cost_to_it(serial_prefill, round_trip_seconds):
    requests = [TraceRequest(0, 100_000, 1, fresh(196)), *(TraceRequest(at, 300, 1, fresh(1)) for at in (1, 4))]
    whole, sliced = (
        simulate(requests, 1, round_trip_seconds, on, serial_prefill=serial_prefill) for on in (False, True)
    )
    assert sliced[0].first_token_seconds < 1.07 * whole[0].first_token_seconds
    assert sliced[0].cached_tokens == 0
    assert all(sliced[at].first_token_seconds < 0.25 * whole[at].first_token_seconds for at in (1, 2))


def test_a_burst_with_one_new_prefix_computes_it_once():
    prefix = fresh(100)
    answers = simulate([TraceRequest(at / 100, 51_500, 1, prefix + fresh(1)) for at in range(8)], ranks=4)
    assert sum(each.prompt_tokens - each.cached_tokens for each in answers) < 1.1 * 51_500


@pytest.mark.parametrize("seed", range(12))
def test_any_history_of_slices_answers_each_request_once_and_leaves_nothing(seed):
    draw = random.Random(seed)
    everyone = [instance("a", 2), instance("b", engine="sglang")]
    rig, prefixes = Rig(*everyone, max_queue_length=25, max_queue_seconds=30).learn(), [fresh(200) for _ in range(3)]
    prompts, waiting, placed, open_slices, ends = {}, set(), set(), [], {}

    def take(key, answer):
        assert key in waiting
        if isinstance(answer, Slice):
            assert 0 < answer.tokens <= len(prompts[key]) * BLOCK
            open_slices.append((key, answer))
            ends.setdefault(key, []).append(answer)
        elif answer is not None:
            waiting.remove(key)
            if isinstance(answer, Placement):
                assert 0 <= answer.sliced_tokens <= answer.cached_tokens
                placed.add(key)

    for key in range(500):
        action = draw.choices(range(7), (20, 30, 12, 12, 1, 25, 1))[0]
        if action == 0:
            prompts[key] = draw.choice(prefixes)[: draw.randint(0, 200)] + fresh(draw.choice((1, 30, 150, 400)))
            waiting.add(key)
            take(key, rig.place(long(prompts[key], streamed=draw.random() < 0.8, priority=draw.randint(0, 1)), key))
        elif action == 1 and open_slices:
            owner, piece = open_slices.pop(draw.randrange(min(len(open_slices), 2)))
            outcome = Outcome(draw.random() < 0.95, draw.choice([None, piece.tokens] * 9 + [0]))
            if outcome.succeeded and piece.rank in rig.index.ranks:
                rig.store(piece.rank, prompts[owner][: piece.tokens // BLOCK])
            rig.scheduler.slice_done(owner, piece, outcome, rig.now)
        elif action == 2:
            rig.first_token(draw.choice([*placed, -1]))
        elif action == 3:
            rig.release(gone := draw.choice([*placed, *placed, *waiting, -1]), draw.random() < 0.8)
            placed.discard(gone)
            waiting.discard(gone)
        elif action == 4:
            rig.set_fleet(*(each for each in everyone if draw.random() < 0.8))
        elif action == 5:
            rig.now += draw.expovariate(3)
        elif action == 6:
            policy = draw.choice(["predicted_latency"] * 4 + ["load_balance"])
            rig.scheduler.configure(Scheduling(policy=policy, max_queue_length=25, max_queue_seconds=30))
        for decision in rig.scheduler.poll(rig.now):
            take(*decision)
        assert rig.scheduler.queue_length == len(waiting)
    assert any(one.tokens < other.tokens for pieces in ends.values() for one, other in pairwise(pieces))
    for key in waiting | placed:
        rig.release(key)
    rig.now += 100
    rig.set_fleet()
    rig.load(RANK)
    selector, dispatcher = rig.scheduler._selector, rig.scheduler._dispatcher
    assert not (selector.ledger.ranks or selector.ledger.reservations or selector.planned or selector._pending)
    assert not (dispatcher.slicer.prefills or dispatcher.queue.begun or rig.poll())
