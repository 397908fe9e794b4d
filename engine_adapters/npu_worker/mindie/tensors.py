"""Our requests as MindIE's input tensors, and its output tensors as our outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_adapters.npu_worker.core.sequence import FinishReason
from engine_adapters.npu_worker.request import InvalidRequest, Logprob, Output, Request

MAX_TENSOR_ITEMS = 4 << 20
OUTPUT_NAMES = frozenset({"OUTPUT_IDS", "IBIS_EOS_ATTR", "OUTPUT_LOGPROBS", "TOP_TOKEN_IDS", "TOP_LOGPROBS"})
TYPE_NAMES = {
    "bool": "TYPE_BOOL",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "uint64": "TYPE_UINT64",
    "float32": "TYPE_FP32",
}

_ENDINGS: dict[str, FinishReason] = {"1": "stop", "2": "abort", "5": "length", "6": "length"}
_ERRORS = {"3": "execution error", "4": "illegal input", "7": "KV pull failed", "8": "KV released"}


def input_arrays(request: Request) -> dict[str, NDArray[Any]]:
    """Flat arrays; each tensor's shape is [1, n]. Stop tokens and strings are applied on our side."""
    sampling = request.sampling
    for name, value in (
        ("min_tokens", sampling.min_tokens),
        ("min_p", sampling.min_p),
        ("logit_bias", sampling.logit_bias),
        ("cache_salt", request.cache_salt),
    ):
        if value:
            raise InvalidRequest(f"the mindie back end does not support {name}")
    if len(request.prompt_token_ids) > MAX_TENSOR_ITEMS:
        raise InvalidRequest(f"the mindie back end takes at most {MAX_TENSOR_ITEMS} prompt tokens")
    sampled = sampling.temperature > 0
    scalars = (
        ("DO_SAMPLE", "bool", sampled),
        ("IGNORE_EOS", "bool", sampling.ignore_eos),
        ("TEMPERATURE", "float32", min(max(sampling.temperature, 1e-5), 1e5) if sampled else None),
        ("TOP_P", "float32", sampling.top_p if sampled else None),
        ("TOP_K", "int32", sampling.top_k if sampled and sampling.top_k > 0 else None),
        ("SEED", "uint64", sampling.seed % 2**64 if sampled and sampling.seed is not None else None),
        ("REPETITION_PENALTY", "float32", sampling.repetition_penalty),
        ("FREQUENCY_PENALTY", "float32", sampling.frequency_penalty),
        ("PRESENCE_PENALTY", "float32", sampling.presence_penalty),
        ("LOGPROBS", "bool", True if sampling.logprobs is not None else None),
        ("TOP_LOGPROBS", "int32", sampling.logprobs),
    )
    arrays = {name: np.array([value], dtype) for name, dtype, value in scalars if value is not None}
    return {"INPUT_IDS": np.array(request.prompt_token_ids, np.int64)} | arrays


def read_output(arrays: Mapping[str, NDArray[Any]], is_final: bool, finish_code: str) -> Output:
    """Rows are padded to the longest in the batch, and a response that only ends a request may have no tokens."""
    output = Output([])
    if "OUTPUT_IDS" in arrays:
        own_code, count = arrays["IBIS_EOS_ATTR"][0].tolist()
        output.token_ids = arrays["OUTPUT_IDS"][0, :count].tolist()
        output.logprobs = _logprobs(arrays, len(output.token_ids))
        if finish_code == "0":
            finish_code = str(own_code)
    if is_final:
        output.finish_reason = _ENDINGS.get(finish_code, "error")
        if output.finish_reason == "error":
            output.error = f"MindIE ended the request: {_ERRORS.get(finish_code, f'finish code {finish_code!r}')}"
    return output


def _logprobs(arrays: Mapping[str, NDArray[Any]], count: int) -> list[Logprob] | None:
    if "OUTPUT_LOGPROBS" not in arrays:
        return None
    own = arrays["OUTPUT_LOGPROBS"][0, :count].tolist()
    if "TOP_TOKEN_IDS" not in arrays:
        return [Logprob(logprob) for logprob in own]
    rows = zip(own, arrays["TOP_TOKEN_IDS"][0].tolist(), arrays["TOP_LOGPROBS"][0].tolist(), strict=False)
    return [Logprob(logprob, list(zip(tokens, values, strict=True))) for logprob, tokens, values in rows]
