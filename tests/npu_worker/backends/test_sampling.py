from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine_adapters.npu_worker.backends.torch.sampler import Row, sample
from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.engine import Sampling
from tests.npu_worker.backends.reference import greedy
from tests.npu_worker.device import DEVICE
from tests.npu_worker.driving import together

LOGITS = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0, 1.0]])
DRAWS = 4000


def choose(output=(), prompt=(0,), **sampling):
    sequence = Sequence(0, list(prompt))
    sequence.tokens += output
    return sample(LOGITS.to(DEVICE, copy=True), [Row(sequence, Sampling(**{"temperature": 0} | sampling))])


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 2}, [TopKLogitsWarper(2)]),
        ({"top_k": 1000}, []),
        ({"top_p": 0.75}, [TopPLogitsWarper(0.75)]),
        ({"top_p": 1e-60}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2.0, "top_k": 4, "top_p": 0.6},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(4), TopPLogitsWarper(0.6)],
        ),
    ],
)
def test_draws_follow_transformers_distribution(sampling, warpers):
    expected = LOGITS
    for warper in warpers:
        expected = warper(None, expected)
    rows = [Row(Sequence(seed, [0]), Sampling(seed=seed, **sampling)) for seed in range(DRAWS)]
    counts = Counter(sample(LOGITS.repeat(DRAWS, 1).to(DEVICE), rows).tokens)
    for token, share in enumerate(expected.softmax(-1)[0].tolist()):
        assert counts[token] / DRAWS == pytest.approx(share, abs=0.025 if share else 0)


def test_penalties_count_the_output_and_only_repetition_counts_the_prompt():
    assert choose([1], frequency_penalty=0.3).tokens == [1]
    assert choose([1, 1], frequency_penalty=0.3).tokens == [3]
    assert choose([1, 1], presence_penalty=0.3).tokens == [1]
    assert choose([1], presence_penalty=0.6).tokens == [3]
    assert choose([0], prompt=[1], presence_penalty=2, frequency_penalty=2).tokens == [1]
    assert choose(prompt=[1], repetition_penalty=1.5).tokens == [3]


def test_no_stop_token_before_min_tokens():
    assert [choose(output, stop_token_ids=(1,), min_tokens=1).tokens for output in ([], [0])] == [[3], [1]]


def test_logprobs_are_the_models_own():
    sampled, own = choose(logit_bias={2: 100}, logprobs=2), LOGITS[0].to(DEVICE).log_softmax(-1).tolist()
    assert (sampled.tokens, sampled.logprobs[0].logprob) == ([2], own[2])
    assert sampled.logprobs[0].top == [(1, own[1]), (3, own[3])]


def test_a_seed_gives_one_reply_alone_batched_or_continued(start_torch, tiny_llama):
    def seeded(prompt, name, seed):
        return greedy(prompt, name, temperature=1.5, top_p=0.95, seed=seed)

    engine, prompt = start_torch(tiny_llama), list(range(10, 20))
    alone = engine.generate(seeded(prompt, "a", 7)).token_ids
    requests = [seeded(prompt, "a", 8), greedy([5], "b"), seeded(prompt, "c", 7), seeded(prompt + alone[:4], "d", 7)]
    other, _, same, continued = (output.token_ids for output in together(engine, requests))
    assert (same, continued[:6]) == (alone, alone[4:])
    assert other != alone
