"""What transformers' `generate` gives, alone, in float32 on the CPU."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from engine_adapters.npu_worker.engine import Request, Sampling

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT_TOKENS = 10
PROMPTS = (
    "The ferry leaves the north pier every hour. Bicycles travel free, and dogs stay on the open deck. To book a car,",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "Water boils at",
)


@cache
def _load(model):
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(model, dtype="float32")


@cache
def generate(model, prompt, **options):
    """The greedy tokens, and their log probabilities."""
    result = _load(model).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        max_new_tokens=OUTPUT_TOKENS,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    tokens = result.sequences[0, len(prompt) :].tolist()
    return tokens, [float(step[0].log_softmax(-1)[token]) for step, token in zip(result.logits, tokens, strict=True)]


def score(model, prompt, output):
    """The log probability of each token of a given output."""
    with torch.inference_mode():
        logprobs = _load(model)(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    return [float(logprobs[position, token]) for position, token in enumerate(output)]


def greedy(prompt, name="a", **sampling):
    defaults = {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return Request(name, list(prompt), Sampling(**defaults | sampling))


def assert_equal(model, prompt, output, **options):
    tokens, logprobs = generate(model, tuple(prompt), **options)
    assert output.token_ids == tokens
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(logprobs, abs=2e-3)
