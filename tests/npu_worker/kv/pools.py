"""Small numpy pools, and the checks that every transport must pass."""

import random

import numpy as np
import pytest

from engine_adapters.npu_worker.kv import Layout, TransferError
from tests.support.waiting import eventually

LAYOUT = Layout("tiny", "float32", block_size=4, kv_heads=2, head_dim=8)
WAIT = 30


def pool(manager, seed=None, layers=3, blocks=12):
    """Random with a seed, zeros without."""
    layout = manager.layout
    shape = (layers, 2, blocks, layout.block_size, layout.kv_heads, layout.head_dim)
    values = (np.zeros(shape) if seed is None else np.random.default_rng(seed).random(shape)).astype(layout.dtype)
    return manager.adopt([(key, value) for key, value in values]), values


def check_pull(prefill, decode, blocks=12):
    """Decode holds the first two blocks already, and gets the rest, scattered."""
    (source, sent), (target, got) = pool(prefill, 1, blocks=blocks), pool(decode, blocks=blocks)
    lent = random.Random(1).sample(range(blocks), blocks // 2)
    into = random.Random(2).sample(range(blocks), len(lent) - 2)
    ended = prefill.offer("pulled", source, lent, seconds=120)
    decode.pull(prefill.address, "pulled", target, into, first=2, timeout_seconds=120).wait()
    expected = np.zeros_like(got)
    expected[:, :, into] = sent[:, :, lent[2:]]
    assert np.array_equal(got, expected)
    assert ended.result(WAIT) == "pulled"
    with pytest.raises(TransferError, match="unknown"):
        decode.pull(prefill.address, "pulled", target, into).wait()


def check_push(prefill, decode):
    """Each layer arrives while the next has not been computed."""
    (source, sent), (target, got) = pool(prefill), pool(decode)
    ended = decode.expect("pushed", target, [7, 8, 2])
    push = prefill.push(decode.address, "pushed", source, [0, 1, 5])
    for layer in range(3):
        assert not ended.done() and not got[layer:].any()
        sent[layer] = np.random.default_rng(layer).random(sent[layer].shape)
        push.layer_ready(layer)
        eventually(lambda layer=layer: np.array_equal(got[layer][:, [7, 8, 2]], sent[layer][:, [0, 1, 5]]))
    push.wait()
    assert ended.result(WAIT) == "filled"
    assert not np.delete(got, [7, 8, 2], axis=2).any()


def check_layer_ranges(prefill, decode):
    """Two pipeline stages each take their part of one key."""
    source, sent = pool(prefill, 3, layers=5)
    (early, got_early), (late, got_late) = pool(decode, layers=2), pool(decode, layers=4)
    ended = prefill.offer("split", source, [3, 4])
    decode.pull(prefill.address, "split", early, [0, 1], remote_layers=range(2), keep=True).wait()
    assert not ended.done()
    decode.pull(prefill.address, "split", late, [1, 0], layers=range(1, 4), remote_layers=range(2, 5)).wait()
    assert np.array_equal(got_early[:, :, [0, 1]], sent[:2, :, [3, 4]])
    assert np.array_equal(got_late[1:, :, [1, 0]], sent[2:, :, [3, 4]]) and not got_late[0].any()
    assert ended.result(WAIT) == "pulled"


def check_empty_pull(prefill, decode):
    (source, _), (target, got) = pool(prefill, 1), pool(decode)
    ended = prefill.offer("unwanted", source, [1, 2])
    decode.pull(prefill.address, "unwanted", target, [], first=2).wait()
    assert ended.result(WAIT) == "pulled" and not got.any()


CHECKS = [check_pull, check_push, check_layer_ranges, check_empty_pull]
