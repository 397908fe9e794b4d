"""Refuses a request that could never be served, and fills in what it left open."""

import msgspec
from msgspec.structs import asdict, replace

from engine_adapters.npu_worker.ranks.rank import RankInfo
from engine_adapters.npu_worker.request import InvalidRequest, Request, Sampling

MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024


def checked(request: Request, info: RankInfo, vocab_size: int, eos_token_ids: frozenset[int]) -> Request:
    prompt = request.prompt_token_ids
    try:
        # A Python caller's types are unchecked until here, and a wrong one would fail the whole batch.
        # The prompt is left to the quicker check below.
        msgspec.convert(asdict(request) | {"prompt_token_ids": []}, Request)
        sampling = msgspec.convert(asdict(request.sampling), Sampling)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
    if not isinstance(prompt, list | tuple):
        raise InvalidRequest("prompt_token_ids must be a list; Engine.encode makes one from text")
    cache_tokens = info.num_blocks * info.block_size
    room = info.max_model_len - len(prompt)
    if not prompt:
        raise InvalidRequest("the prompt is empty")
    if room < 1:
        raise InvalidRequest(
            f"the prompt has {len(prompt)} tokens, and the model's maximum context length is {info.max_model_len}, "
            "output included"
        )
    if len(prompt) > cache_tokens:
        raise InvalidRequest(f"the prompt has {len(prompt)} tokens, and a rank's KV cache holds {cache_tokens}")
    max_tokens = room if sampling.max_tokens is None else sampling.max_tokens
    if max_tokens > room:
        raise InvalidRequest(
            f"the prompt has {len(prompt)} tokens and max_tokens is {max_tokens}, "
            f"but the model's maximum context length is {info.max_model_len}"
        )
    for name, ids in (
        ("prompt", prompt),
        ("stop_token_ids", sampling.stop_token_ids),
        ("logit_bias", sampling.logit_bias),
    ):
        if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size):
            raise InvalidRequest(f"{name}: token ids must be integers from 0 to {vocab_size - 1}")
    _check_sampling(sampling, max_tokens)
    stop_token_ids = sampling.stop_token_ids if sampling.ignore_eos else (*sampling.stop_token_ids, *eos_token_ids)
    return replace(request, sampling=replace(sampling, max_tokens=max_tokens, stop_token_ids=stop_token_ids))


def _check_sampling(sampling: Sampling, max_tokens: int) -> None:
    rules = (
        (max_tokens >= 1, "max_tokens must be at least 1"),
        (0 <= sampling.min_tokens <= max_tokens, "min_tokens must be from 0 to max_tokens"),
        (0 <= sampling.temperature <= 1e3, "temperature must be from 0 to 1000"),
        (0 < sampling.top_p <= 1, "top_p must be above 0 and at most 1"),
        (-1 <= sampling.top_k < 2**31, "top_k must be a count of tokens, or 0 or -1 for no limit"),
        (0 <= sampling.min_p <= 1, "min_p must be from 0 to 1"),
        (-2 <= sampling.presence_penalty <= 2, "presence_penalty must be from -2 to 2"),
        (-2 <= sampling.frequency_penalty <= 2, "frequency_penalty must be from -2 to 2"),
        (1e-3 <= sampling.repetition_penalty <= 1e3, "repetition_penalty must be from 0.001 to 1000"),
        (all(-100 <= bias <= 100 for bias in (sampling.logit_bias or {}).values()), "logit_bias is from -100 to 100"),
        (0 <= (sampling.logprobs or 0) <= MAX_LOGPROBS, f"logprobs must be from 0 to {MAX_LOGPROBS}"),
        (-(2**63) <= (sampling.seed or 0) < 2**64, "seed must fit in 64 bits"),
        (
            max(len(sampling.stop), len(sampling.stop_token_ids)) <= MAX_STOPS,
            f"stop and stop_token_ids take at most {MAX_STOPS} entries each",
        ),
        (
            all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in sampling.stop),
            f"stop takes strings of 1 to {MAX_STOP_CHARACTERS} characters",
        ),
    )
    for holds, message in rules:
        if not holds:
            raise InvalidRequest(message)
