import random

import pytest

from coordinator.tokenizer.fingerprints import PromptFingerprints
from coordinator.tokenizer.prompt import Prompt


def ids(seed, count):
    return random.Random(seed).choices(range(50_000), k=count)


def add(recent, tokens, cached=0, scope="team", now=0.0):
    return recent.add(scope, Prompt.from_ids(tokens), cached, now)


@pytest.mark.parametrize("seed", range(30))
def test_a_changed_stretch_is_found_among_other_conversations(seed):
    rng, recent = random.Random(seed), PromptFingerprints()
    head, system = ids("head", rng.randrange(3000)), ids("system", 500)
    history = ids(seed, rng.randrange(2000, 20_000))
    assert add(recent, [*head, 1, *system, *history]) is None
    for other in range(20):
        add(recent, [*head, 2, other, *system, *ids(f"other {other}", 3000)], len(head))
    stamp = [3] * rng.randrange(1, 40)
    found = add(recent, [*head, *stamp, *system, *history, *ids("turn", 400)], len(head) // 16 * 16)
    assert found.position == len(head)
    assert found.lost_tokens == pytest.approx(len(system) + len(history), rel=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_conversations_that_grow_and_read_the_same_file_do_not_diverge(seed):
    rng, recent, file = random.Random(seed), PromptFingerprints(), ids("file", 800)
    talks = [[*ids("system", 1000), *ids(f"{seed} {n}", 3000)] for n in range(5)]
    for turn in range(40):
        talk = rng.choice(talks)
        # Whether or not the cache still has its last turn.
        cached = rng.choice([0, 992, len(talk) // 16 * 16])
        talk += ids(f"{seed} turn {turn}", 2000) + (file if rng.random() < 0.5 else [])
        assert add(recent, talk, cached) is None


def test_a_new_date_is_blamed_although_another_conversation_has_already_cached_it():
    recent, system, history = PromptFingerprints(), ids("system", 1000), ids("history", 5000)
    add(recent, [7, 1, *system, *history])
    assert add(recent, [7, 2, *system, *history], cached=992)[:2] == (1, 5010)


def test_what_an_earlier_prompt_started_with_is_lost_to_another_cause():
    recent, start, end = PromptFingerprints(), ids("start", 5000), ids("end", 500)
    add(recent, [*start, 1, *end])
    found = add(recent, [*start, 2, *end])
    assert (found.position, found.other_tokens) == (5000, 5000)


def test_other_teams_and_old_prompts_are_not_compared():
    recent, history = PromptFingerprints(most_bytes=3000), ids("history", 1000)
    add(recent, [1, *history])
    assert add(recent, [2, *history], scope="other") is None
    assert add(recent, [3, *history]) is not None
    for other in range(3):
        add(recent, ids(other, 1000))
    assert add(recent, [4, *history]) is None
    assert len(recent._by_key) <= 24


def test_only_a_few_short_prompts_are_compared_each_second():
    recent, short, long = PromptFingerprints(), ids("short", 200), ids("long", 600)
    assert sum(add(recent, [stamp, *short]) is not None for stamp in range(100)) == 19
    assert sum(add(recent, [stamp, *long]) is not None for stamp in range(100)) == 99
    assert add(recent, [100, *short], now=1.0) is not None
