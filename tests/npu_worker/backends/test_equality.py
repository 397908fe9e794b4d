"""Greedy output equals transformers' `generate`. Our side runs on the test device, and the reference on the CPU."""

import pytest

from tests.npu_worker.backends.reference import PROMPTS, SMOL, assert_equal, greedy
from tests.npu_worker.device import DEVICE
from tests.npu_worker.driving import by_pull, by_push, rank_of, together

VARIANTS = {
    "llama": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "mistral": {"num_key_value_heads": 6},
}


@pytest.fixture(scope="module", params=["smol", *VARIANTS])
def model(request, tiny_model):
    return SMOL if request.param == "smol" else tiny_model(request.param, **VARIANTS[request.param])


@pytest.fixture(scope="module")
def prompts(model, tokenizer):
    return [[token if model == SMOL else token % 512 for token in tokenizer.encode(text).ids] for text in PROMPTS]


def assert_batch_equal(engine, model, prompts):
    outputs = together(engine, [greedy(prompt, str(index)) for index, prompt in enumerate(prompts)])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_equal(model, prompt, output)
    return outputs


def test_alone_and_after_a_prefix_hit(start_torch, model, prompts):
    engine = start_torch(model)
    for cached_tokens in (0, (len(prompts[0]) - 1) // 4 * 4):
        output = engine.generate(greedy(prompts[0]))
        assert output.cached_tokens == cached_tokens
        assert_equal(model, prompts[0], output)


def test_batched_with_a_prefix_shared_inside_the_batch(start_torch, model, prompts):
    outputs = assert_batch_equal(start_torch(model), model, [*prompts, prompts[0]])
    assert outputs[-1].cached_tokens >= 20


def test_chunked_among_streams(start_torch, model, prompts):
    assert_batch_equal(start_torch(model, max_num_batched_tokens=7), model, prompts[::-1])


@pytest.mark.parametrize("host_blocks", [0, 32], ids=["recompute", "swap"])
def test_after_preemption(start_torch, model, prompts, host_blocks):
    media = set()
    engine = start_torch(
        model,
        num_blocks=sum(-(-len(prompt) // 4) for prompt in prompts) + 1,
        host_blocks=host_blocks,
        on_events=lambda _, events: media.update(event.medium for event in events),
    )
    assert_batch_equal(engine, model, prompts)
    assert rank_of(engine).stats().preemptions > 0
    assert ("CPU" in media) == bool(host_blocks)


@pytest.mark.parametrize("hand_off", [by_pull, by_push])
def test_across_prefill_and_decode(start_torch, model, prompts, hand_off):
    prefill = start_torch(model, role="prefill", max_num_batched_tokens=11)
    decode = start_torch(model, role="decode")
    decode.generate(greedy(prompts[0][:9], max_tokens=1))
    assert_equal(model, prompts[0], hand_off(prefill, decode, greedy(prompts[0])))
    assert rank_of(decode).stats().received_tokens == len(prompts[0]) - 8


def test_after_a_hit_in_host_memory(start_torch, tiny_llama):
    engine, prompt = start_torch(tiny_llama, num_blocks=8, host_blocks=16), range(10, 31)
    engine.generate(greedy(prompt))
    engine.generate(greedy(range(100, 122)))
    output = engine.generate(greedy(prompt))
    assert output.cached_tokens == 20
    assert_equal(tiny_llama, prompt, output)


def test_decoding_in_several_groups_never_reads_unwritten_memory(start_torch, tiny_llama, monkeypatch):
    monkeypatch.setattr(
        "engine_adapters.npu_worker.backends.torch.attention._GATHER_BYTES", {DEVICE.partition(":")[0]: 64 * 64}
    )
    engine = start_torch(tiny_llama)
    for layer in rank_of(engine).runner.kv_layers():
        for tensor in layer:
            tensor.fill_(float("nan"))
    assert_batch_equal(engine, tiny_llama, [range(length, 2 * length) for length in (40, 3, 17, 5, 11)])


def test_with_a_repetition_penalty(start_torch, tiny_llama):
    prompt = range(10, 200)
    output = start_torch(tiny_llama).generate(greedy(prompt, repetition_penalty=1.8))
    assert_equal(tiny_llama, prompt, output, repetition_penalty=1.8)
