"""torch_npu's two paged calls on CPU tensors, written naively and refusing whatever their documentation rules out."""

import torch

calls = []


class Npu:
    """`torch.npu`."""

    device = None

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def set_device(self, index):
        self.device = index

    def empty_cache(self):
        assert self.device is not None

    synchronize = empty_cache

    def mem_get_info(self):
        assert self.device is not None
        return 1 << 20, 64 << 30


def _check(*tensors):
    assert {tensor.dtype for tensor in tensors} in ({torch.float16}, {torch.bfloat16})
    assert all(tensor.is_contiguous() for tensor in tensors)


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    assert cache_mode in (None, "Norm"), "PA_NZ is [blocks, heads * head size / 16, block size, 16]"
    _check(key, value, key_cache, value_cache)
    blocks, block_size, *head_shape = key_cache.shape
    assert key.shape == value.shape == (len(slot_mapping), *head_shape) and value_cache.shape == key_cache.shape
    assert key_cache.data_ptr() % (2 << 20) == value_cache.data_ptr() % (2 << 20) == 0
    slots = slot_mapping.tolist()
    assert slot_mapping.dtype == torch.int32 and len(set(slots)) == len(slots)
    for row, slot in enumerate(slots):
        assert 0 <= slot < blocks * block_size
        key_cache[divmod(slot, block_size)] = key[row]
        value_cache[divmod(slot, block_size)] = value[row]


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    block_table,
    block_size,
    input_layout,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    num_heads,
    num_key_value_heads,
    scale,
    sparse_mode,
):
    _check(query, key, value)
    tokens, heads, head_dim = query.shape
    assert (input_layout, sparse_mode, heads, block_size % 128) == ("TND", 3, num_heads, 0)
    assert block_size <= 512
    assert key.shape == value.shape == (len(key), block_size, num_key_value_heads * head_dim)
    assert atten_mask.dtype == torch.int8 and torch.equal(atten_mask, torch.ones(2048, 2048, dtype=torch.int8).triu(1))
    assert block_table.dtype == torch.int32 and block_table.min() >= 0 and block_table.max() < len(key)
    assert isinstance(actual_seq_lengths, list) and isinstance(actual_seq_lengths_kv, list)
    assert actual_seq_lengths[-1] == tokens
    output, start = torch.empty_like(query), 0
    for table, end, length in zip(block_table.long(), actual_seq_lengths, actual_seq_lengths_kv, strict=True):
        assert 0 < end - start <= length <= len(table) * block_size
        k, v = (
            cache[table].view(-1, num_key_value_heads, head_dim).repeat_interleave(heads // num_key_value_heads, 1)
            for cache in (key, value)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), k.float()) * scale
        unseen = torch.arange(len(k)) > torch.arange(length - (end - start), length)[:, None]
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), v.float())
        calls.append((end - start, length))
        start = end
    return output, torch.empty(0)
