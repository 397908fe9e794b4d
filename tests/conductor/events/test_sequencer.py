import random

import pytest

from coordinator.conductor.events.sequencer import Sequencer


class Log(list):
    """The batches that count at present."""

    apply = list.append
    drop = list.clear

    def confirm(self):
        pass


def batches(life, count):
    return [(seq, f"{life}:{seq}".encode()) for seq in range(count)]


def settle(sequencer, buffer, rng=None):
    """Answers replay requests from the buffer, or fails them if it is None. With `rng`, answers lose messages."""
    for _ in range(200):
        if not sequencer.wants_replay:
            return
        start = sequencer.start_replay()
        answer = [batch for batch in buffer or () if batch[0] >= start and (rng is None or rng.random() > 0.05)]
        if all(sequencer.replayed(*batch) for batch in answer):
            sequencer.replay_failed() if buffer is None else sequencer.replay_ended()
    pytest.fail("the sequencer never stops asking")


def deliver(sequencer, live, buffer):
    for batch in live:
        sequencer.live(*batch)
        settle(sequencer, buffer)


def payloads(history):
    return [payload for _, payload in history]


def test_live_messages_that_a_replay_overtook_are_not_applied_again():
    history, sequencer = batches("a", 9), Sequencer(log := Log())
    sequencer.reconnected()
    settle(sequencer, history[:7])
    deliver(sequencer, history[3:], history)
    assert (log, sequencer.gaps, sequencer.restarts) == (payloads(history), 0, 0)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("first_heard", [0, 1, 2, 4, 7])
def test_a_restart_without_a_reconnection_is_noticed(first_heard, replay):
    sequencer, new = Sequencer(log := Log()), batches("b", first_heard + 1)
    deliver(sequencer, batches("a", 3), None)
    deliver(sequencer, new[-1:], new if replay else None)
    assert log == payloads(new if replay else new[-1:])


def test_a_hole_in_an_answer_is_asked_for_again():
    history, sequencer = batches("a", 6), Sequencer(log := Log())
    sequencer.reconnected()
    sequencer.start_replay()
    assert [sequencer.replayed(*history[seq]) for seq in (0, 1, 4)] == [True, True, False]
    settle(sequencer, history)
    assert log == payloads(history)


def test_a_replay_port_of_another_rank_is_not_believed():
    ours, theirs, sequencer = batches("a", 5), batches("b", 50), Sequencer(log := Log())
    sequencer.reconnected()
    settle(sequencer, theirs)
    deliver(sequencer, ours[3:], theirs)
    assert log == payloads(ours[3:])


def test_a_failed_catch_up_costs_nothing():
    sequencer = Sequencer(log := Log())
    deliver(sequencer, batches("a", 3), None)
    sequencer.catch_up()
    settle(sequencer, None)
    assert len(log) == 3


@pytest.mark.parametrize("seed", range(200))
def test_what_counts_is_always_an_unbroken_stretch_of_the_present_life(seed):
    rng = random.Random(seed)
    buffer_steps, lossy = rng.choice([0, 1, 5, 1000]), rng.choice([None, rng])
    sequencer = Sequencer(log := Log())
    for life in range(4):
        history = batches(life, rng.randrange(60))
        sent = heard = rng.randint(0, min(len(history), 10))
        sequencer.reconnected()
        while True:
            settle(sequencer, history[:sent][-buffer_steps:] if buffer_steps else None, lossy)
            end = sequencer.last.seq + 1 if sequencer.last else 0
            assert log == payloads(history[end - len(log) : end])
            if buffer_steps == 1000 and not lossy:
                assert len(log) == end
            heard += rng.random() < 0.15
            if heard >= len(history):
                break
            sent = min(len(history), max(sent, heard + rng.randint(1, 4)))
            sequencer.live(*history[heard])
            heard += 1
