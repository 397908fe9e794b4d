"""Chooses each sequence's next token from its logits."""

import random
from collections import Counter
from hashlib import blake2b
from typing import NamedTuple

import torch

from engine_adapters.npu_worker.core.sequence import Sequence
from engine_adapters.npu_worker.ranks.paged_rank import Sampled
from engine_adapters.npu_worker.request import Logprob, Sampling

_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0
_DRAW_BITS = 23


class Row(NamedTuple):
    """A sequence that needs its next token, with its sampling options."""

    sequence: Sequence
    sampling: Sampling


def sample(logits: torch.Tensor, rows: list[Row]) -> Sampled:
    """Changes `logits`. Log probabilities are the model's own, before penalties and temperature."""
    reported = [index for index, row in enumerate(rows) if row.sampling.logprobs is not None]
    logprobs = logits[reported].log_softmax(-1).nan_to_num_(_LOWEST_LOGPROB, neginf=_LOWEST_LOGPROB)
    for index, row in enumerate(rows):
        _adjust(logits[index], *row)
    tokens = logits.argmax(-1)
    if drawn := [index for index, row in enumerate(rows) if row.sampling.temperature >= _GREEDY_BELOW]:
        tokens[drawn] = _draw(logits[drawn], [rows[index] for index in drawn])
    sampled = Sampled(tokens.tolist(), {})
    for index, own in zip(reported, logprobs, strict=True):
        sequence, sampling = rows[index]
        values, ids = own.topk(min(sampling.logprobs or 0, len(own)))
        top = list(zip(ids.tolist(), values.tolist(), strict=True))
        sampled.logprobs[sequence.id] = Logprob(float(own[sampled.tokens[index]]), top)
    return sampled


def _adjust(logits: torch.Tensor, sequence: Sequence, sampling: Sampling) -> None:
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(list(set(sequence.tokens)), device=logits.device)
        scores, penalty = logits[seen], sampling.repetition_penalty
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if (sampling.presence_penalty or sampling.frequency_penalty) and sequence.output_tokens:
        counts = Counter(sequence.tokens[sequence.prompt_tokens :])
        repeats = logits.new_tensor(list(counts.values()))
        logits[list(counts)] -= sampling.presence_penalty + sampling.frequency_penalty * repeats
    if sequence.output_tokens < sampling.min_tokens and sampling.stop_token_ids:
        logits[[token for token in sampling.stop_token_ids if token < len(logits)]] = -torch.inf


def _draw(logits: torch.Tensor, rows: list[Row]) -> torch.Tensor:
    weights = (logits / _column(logits, [row.sampling.temperature for row in rows])).softmax(-1)
    if any(row.sampling.min_p for row in rows):
        floor = weights.amax(-1, keepdim=True) * _column(weights, [row.sampling.min_p for row in rows])
        weights.masked_fill_(weights < floor, 0)
    if cut := [index for index, (_, sampling) in enumerate(rows) if sampling.top_k > 0 or sampling.top_p < 1]:
        weights[cut] = _truncated(weights[cut], [rows[index].sampling for index in cut])
    cumulative = weights.cumsum(-1)
    points = cumulative[:, -1:] * _column(weights, [_uniform(*row) for row in rows])
    return torch.searchsorted(cumulative, points, right=True).flatten().clamp_(max=logits.shape[1] - 1)


def _truncated(weights: torch.Tensor, samplings: list[Sampling]) -> torch.Tensor:
    """Keeps the top k, and of those the fewest that hold the share p of their weight."""
    vocabulary = weights.shape[1]
    limits = [min(sampling.top_k, vocabulary) if sampling.top_k > 0 else vocabulary for sampling in samplings]
    top, ids = weights.topk(max(limits))
    places = torch.arange(top.shape[1], device=top.device)
    top.masked_fill_(places >= _column(places, limits), 0)
    cumulative = top.cumsum(-1)
    wanted = cumulative[:, -1:] * _column(top, [sampling.top_p for sampling in samplings])
    top.masked_fill_((cumulative - top >= wanted) & (places > 0), 0)
    return torch.zeros_like(weights).scatter_(1, ids, top)


def _uniform(sequence: Sequence, sampling: Sampling) -> float:
    """A seeded draw depends on the position alone, so batching, preemption or a move to another worker keeps it."""
    if sampling.seed is None:
        bits = random.getrandbits(_DRAW_BITS)
    else:
        digest = blake2b(b"%d %d" % (sampling.seed, len(sequence.tokens)), digest_size=4).digest()
        bits = int.from_bytes(digest) >> (32 - _DRAW_BITS)
    return bits / (1 << _DRAW_BITS)


def _column(like: torch.Tensor, values: list[float] | list[int]) -> torch.Tensor:
    return like.new_tensor(values)[:, None]
