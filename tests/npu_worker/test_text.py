import random

import pytest

from engine_adapters.npu_worker.engine import Output, Request, Sampling
from engine_adapters.npu_worker.text import Detokenizer

TEXT = " naïve 日本語 🙂 banana bandana, and a band."


def stream(tokenizer, sampling, step, prompt=(100,)):
    tokens = tokenizer.encode(TEXT).ids
    detokenizer, total = Detokenizer(tokenizer, Request("a", list(prompt), sampling)), Output([])
    for start in range(0, len(tokens), step):
        output = Output(tokens[start : start + step], "length" if start + step >= len(tokens) else None)
        detokenizer.fill(output)
        total.extend(output)
        if total.finish_reason:
            break
    return total


def test_characters_that_span_tokens_come_out_whole(tokenizer):
    assert stream(tokenizer, Sampling(), 1).text == TEXT


def test_a_prompt_that_ends_inside_a_character_does_not_leak_into_the_reply(tokenizer):
    assert stream(tokenizer, Sampling(), 1, tokenizer.encode("secret 🙂").ids[:-1]).text == TEXT


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("include", [False, True])
def test_any_stop_string_cuts_where_a_plain_search_would(tokenizer, step, include):
    rng = random.Random(0)
    for _ in range(200):
        start = rng.randrange(len(TEXT))
        stop = TEXT[start : start + rng.randint(1, 12)] + rng.choice(["", "", "!"])
        reply = stream(tokenizer, Sampling(stop=(stop, "never"), include_stop_str_in_output=include), step)
        before, found, _ = TEXT.partition(stop)
        assert (reply.text, reply.stop_reason) == (before + found * include, found or None)
