import pytest
import torch
from msgspec.structs import replace

from engine_adapters.npu_worker.kv import TransferError, transport
from tests.npu_worker.device import DEVICE
from tests.npu_worker.kv.pools import LAYOUT, WAIT


def filled(cache):
    for tensor in cache.tensors:
        tensor.copy_(torch.randn(tensor.shape))
    return cache


def same(one, blocks, other, other_blocks):
    pairs = zip(one.tensors, other.tensors, strict=True)
    return all(torch.equal(ours[blocks].cpu(), theirs[other_blocks].cpu()) for ours, theirs in pairs)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("staged", [False, True])
def test_an_engines_tensors_are_filled_in_place(manager, monkeypatch, dtype, staged):
    layout = replace(LAYOUT, dtype=dtype)
    prefill, decode = manager(layout), manager(layout)
    source = filled(prefill.allocate_paged(2, 8, DEVICE))
    with torch.inference_mode():
        pool = torch.zeros(2, 2, 8, 4, 2, 8, dtype=getattr(torch, dtype), device=DEVICE)
    target = decode.adopt([(key, value) for key, value in pool])
    if staged:
        # The path of an accelerator's memory, which the CPU cannot address, in several steps a tensor.
        source.memory = target.memory = None
        monkeypatch.setattr(transport, "_STAGING_BYTES", 2 * source.block_bytes)
    prefill.offer("key", source, [5, 1, 2])
    decode.pull(prefill.address, "key", target, [0, 7, 3]).wait()
    assert same(source, [5, 1, 2], target, [0, 7, 3]) and torch.equal(pool[1, 1, 7], source.layer(1)[1][1])


def test_a_contiguous_cache_is_pulled_into_a_slot_or_into_blocks_and_then_freed(manager):
    prefill, decode = manager(), manager()
    source = filled(prefill.allocate_contiguous(2, tokens=10, keys=["first", None, "third"], device=DEVICE))
    assert source.layer(0)[0].shape == (3, 12, 2, 8)
    prefill.deallocate(source)
    assert prefill.usage() == (1, 2, 0)

    slots = decode.allocate_contiguous(2, tokens=16, keys=[None, None], device=DEVICE)
    decode.pull(prefill.address, "third", slots, slots.slot(1, tokens=10)).wait()
    assert torch.equal(slots.layer(1)[0][1, :10], source.layer(1)[0][2, :10])

    paged = decode.allocate_paged(2, 8, DEVICE)
    decode.pull(prefill.address, "first", paged, [6, 2, 4]).wait()
    assert torch.equal(decode.read(paged, 0, [6, 2, 4])[1].flatten(0, 1), source.layer(0)[1][0].cpu())
    assert prefill.usage() == (0, 0, 0)


def test_a_failed_allocation_leaves_nothing_behind(manager):
    ours = manager()
    with pytest.raises(TransferError, match="still in use"):
        ours.allocate_contiguous(1, 4, keys=["same", "same"])
    assert ours.usage() == (0, 0, 0)


def test_blocks_are_copied_and_swapped_out_and_back(manager):
    ours = manager()
    device, host = filled(ours.allocate_paged(2, 6, DEVICE)), ours.allocate_paged(2, 3)
    ours.copy_blocks(device, {0: [1, 2], 3: [4]})
    assert same(device, [0, 0, 3], device, [1, 2, 4]) and not same(device, [0], device, [3])
    ours.swap(device, host, {3: 2, 5: 0})
    ours.swap(host, device, {2: 0, 0: 1})
    assert same(device, [3, 5], device, [0, 1])


def test_bad_arguments_are_refused_at_the_call(manager):
    ours = manager()
    cache, good = ours.allocate_paged(2, 4), torch.zeros(4, 4, 2, 8)
    for call, message in [
        (lambda: ours.adopt([(good, good.half())]), "layer 0's V"),
        (lambda: ours.adopt([(good, good.transpose(0, 1))]), "not contiguous"),
        (lambda: ours.offer("key", cache, [-1]), "0..3"),
        (lambda: ours.expect("key", cache, [1, 1]), "named twice"),
        (lambda: ours.swap(cache, ours.allocate_paged(1, 4), {0: 0}), "2 layers into 1"),
        (lambda: ours.pull(ours.address, "key", cache, [0], layers=range(3)), "layers within"),
        (lambda: ours.pull(ours.address, "key", cache, [0], remote_layers=range(1)), "run of 2 layers"),
        (lambda: cache.slot(1), "1 slots"),
        (lambda: cache.layer(2), "layers within"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    ended = ours.offer("key", cache, [0])
    ours.deallocate(cache)
    with pytest.raises(ValueError, match="deallocated"):
        ours.read(cache, 0, [0])
    ours.close()
    assert ended.result(WAIT) == "removed"


def test_the_manuals_example_runs(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "kv-transfer.md").read_text()
    names = {}
    exec(page.partition("```python")[2].partition("```")[0], names)
    assert names["decode"].usage().keys == 0
