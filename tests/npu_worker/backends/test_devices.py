import gc
import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

from engine_adapters.npu_worker.backends.torch import device
from engine_adapters.npu_worker.engine import SetupError
from tests.npu_worker.backends import fake_torch_npu
from tests.npu_worker.backends.reference import assert_equal, greedy, score
from tests.npu_worker.device import DEVICE
from tests.npu_worker.driving import by_push, rank_of, together

without_hardware = pytest.mark.skipif(DEVICE != "cpu", reason="it stands in for the hardware")
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
LOGPROB_TOLERANCE = {"float16": 0.02, "bfloat16": 0.16}
"""bfloat16 has three bits fewer."""


@pytest.fixture
def fake_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", fake_torch_npu)
    monkeypatch.setattr(fake_torch_npu, "calls", [])
    monkeypatch.setattr(torch, "npu", fake_torch_npu.Npu(), raising=False)
    monkeypatch.setattr(device, "place_of", lambda kind, index: torch.device("cpu"))


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("qwen3", head_dim=128, initializer_range=0.1)


def assert_close_in_half_precision(start_torch, model, device_name, dtype="float16"):
    """Rounding may change a greedy choice, so each reply is scored by the reference instead of compared with it."""
    settings = {"device": device_name, "dtype": dtype, "block_size": 128, "max_num_batched_tokens": 200}
    prefill = start_torch(model, role="prefill", num_blocks=4, host_blocks=4, **settings)
    decode = start_torch(model, role="decode", num_blocks=4, **settings)
    prompts = [list(range(10, 265)), list(range(300, 425)), list(range(10, 150)), [7]]
    outputs = together(prefill, [greedy(prompt, str(index)) for index, prompt in enumerate(prompts)])
    outputs.append(by_push(prefill, decode, greedy(prompts[0])))
    for prompt, output in zip([*prompts, prompts[0]], outputs, strict=True):
        logprobs = [entry.logprob for entry in output.logprobs]
        assert logprobs == pytest.approx(score(model, prompt, output.token_ids), abs=LOGPROB_TOLERANCE[dtype])
    assert outputs[2].cached_tokens == 128 and rank_of(prefill).stats().preemptions
    assert rank_of(decode).stats().received_tokens == 255


@pytest.mark.parametrize("dtype", LOGPROB_TOLERANCE)
def test_half_precision(start_torch, model, dtype):
    """On a real NPU, this is the test that goes through torch_npu's paged calls."""
    assert_close_in_half_precision(start_torch, model, DEVICE, dtype)


@on_a_gpu
@pytest.mark.parametrize("dtype", LOGPROB_TOLERANCE)
def test_a_gpu_attends_over_a_long_prompt_in_chunks(start_torch, tiny_model, dtype):
    """The fused kernels work in tiles, of which the other tests' prompts fill only one or two."""
    model = tiny_model("qwen3", head_dim=128, initializer_range=0.1, max_position_embeddings=8192)
    engine = start_torch(model, dtype=dtype, block_size=128, num_blocks=128, max_num_batched_tokens=2048)
    tokens = random.Random(0).choices(range(512), k=5003)
    prompts = [tokens, tokens[:3001] + tokens[:77], tokens[1000:1300]]
    outputs = together(engine, [greedy(prompt, str(index)) for index, prompt in enumerate(prompts)])
    for prompt, output in zip(prompts, outputs, strict=True):
        logprobs = [entry.logprob for entry in output.logprobs]
        assert logprobs == pytest.approx(score(model, prompt, output.token_ids), abs=LOGPROB_TOLERANCE[dtype])
    assert outputs[1].cached_tokens == 2944


@on_a_gpu
def test_a_gpu_is_chosen_by_default_and_most_of_its_memory_is_cache(start_torch, model):
    torch.cuda.empty_cache()
    free_bytes = torch.cuda.mem_get_info()[0]
    engine = start_torch(model, device="auto", block_size=128, num_blocks=None)
    tensors = [tensor for layer in rank_of(engine).runner.kv_layers() for tensor in layer]
    assert all(tensor.is_cuda for tensor in tensors)
    assert sum(tensor.nbytes for tensor in tensors) == pytest.approx(0.8 * free_bytes, rel=0.05)
    assert_equal(model, range(10, 20), engine.generate(greedy(range(10, 20))))


@on_a_gpu
def test_a_closed_engine_gives_its_gpu_memory_back(start_torch, model):
    gc.collect()
    before = torch.cuda.memory_allocated()
    engine = start_torch(model, block_size=128, num_blocks=2000)
    assert torch.cuda.memory_allocated() - before > 1 << 30
    engine.close()
    assert torch.cuda.memory_allocated() - before < 1 << 28


def weak_references_to_memory(engine):
    """To the storage, since any view of a tensor keeps that alive."""
    runner = rank_of(engine).runner
    tensors = [*runner.kv_layers()[0], runner._pool._host, *runner._model._model.state_dict().values()]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


def test_a_closed_engine_keeps_no_tensor(start_torch, tiny_llama):
    engines = [start_torch(tiny_llama, role=role, host_blocks=2) for role in ("mixed", "prefill", "decode")]
    engines[0].generate(greedy(range(10, 20)))
    by_push(*engines[1:], greedy(range(10, 20)))
    for engine in engines:
        memory = weak_references_to_memory(engine)
        assert not any(each.expired() for each in memory[:3])
        engine.close()
        assert all(each.expired() for each in memory)


@on_a_gpu
def test_a_gpu_that_is_not_there_is_refused(start_torch, model):
    with pytest.raises(SetupError, match="needs cuda:99, and torch sees"):
        start_torch(model, device="cuda:99")


@without_hardware
def test_an_npu_attends_through_the_paged_calls(start_torch, model, fake_npu):
    assert_close_in_half_precision(start_torch, model, "npu")
    assert {(200, 200), (55, 255), (1, 256)} <= set(fake_torch_npu.calls)


@without_hardware
def test_an_npu_in_float32_uses_stock_operators_and_sizes_its_cache_by_free_memory(start_torch, tiny_llama, fake_npu):
    engine = start_torch(tiny_llama, device="NPU:1", num_blocks=None)
    assert_equal(tiny_llama, range(10, 20), engine.generate(greedy(range(10, 20))))
    block_bytes = 3 * 2 * 4 * 2 * 8 * 4
    assert (torch.npu.device, fake_torch_npu.calls, engine.quotas().blocks) == (1, [], (1 << 20) * 0.8 // block_bytes)


@without_hardware
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "npu:2"}, "torch sees 2 device"),
        ({"device": "npu", "dtype": "bfloat16"}, "--block-size must be one of"),
        ({"device": "npu", "dtype": "bfloat16", "block_size": 640}, "--block-size must be one of"),
    ],
)
def test_what_an_npu_cannot_do_is_refused(start_torch, tiny_llama, fake_npu, settings, cause):
    with pytest.raises(SetupError, match=cause):
        start_torch(tiny_llama, **settings)


@without_hardware
def test_a_missing_torch_npu_or_cann_says_what_to_install(start_torch, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(SetupError, match=r"^[^\n]*pip install 'torch-npu==[^\n]*$"):
        start_torch(tiny_llama, device="npu")
    monkeypatch.delitem(sys.modules, "torch_npu")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file\\nmore')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match=r"^[^\n]*libhccl.so[^\n]*install CANN[^\n]*$"):
        start_torch(tiny_llama, device="auto")


@pytest.mark.parametrize(
    ("model_type", "config", "settings", "cause"),
    [
        ("gpt2", {}, {}, "its type is 'gpt2'"),
        ("mistral", {"sliding_window": 16}, {}, "--max-model-len 16"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "dynamic RoPE"),
        ("llama", {}, {"max_model_len": 513}, "512 positions"),
        ("llama", {}, {"device": "tpu"}, "--device must be"),
        ("llama", {}, {"num_blocks": 1 << 45}, "lower --num-blocks"),
    ],
)
def test_what_cannot_run_is_refused_clearly(start_torch, tiny_model, model_type, config, settings, cause):
    with pytest.raises(SetupError, match=cause):
        start_torch(tiny_model(model_type, **config), **settings)


def test_a_folder_without_all_its_weights_is_refused_clearly(start_torch, tiny_llama, tmp_path):
    (tmp_path / "config.json").write_bytes(Path(tiny_llama, "config.json").read_bytes())
    with pytest.raises(SetupError, match="cannot load"):
        start_torch(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(Path(tiny_llama, "model.safetensors").read_bytes()[:5000])
    with pytest.raises(SetupError, match="cannot load"):
        start_torch(str(tmp_path))
    weights = load_file(Path(tiny_llama, "model.safetensors"))
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"such as model\.norm\.weight"):
        start_torch(str(tmp_path))
