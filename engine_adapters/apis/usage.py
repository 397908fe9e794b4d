"""Reads the token counts of a reply or an event, wherever its API keeps them.

Teams are billed by these, so they are taken from their place in the document and not searched for as bytes: a reply
can echo objects that its client wrote.
"""

import json
import re
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

_Count = Annotated[int, Meta(ge=0, lt=1 << 32)] | None


class Counts(NamedTuple):
    """What an engine says of one sequence, or of a whole reply. None is what it left out."""

    prompt: int | None = None
    """With the cached ones."""
    cached: int | None = None
    output: int | None = None


class _Details(Struct):
    cached_tokens: _Count = None


class _Usage(Struct):
    prompt_tokens: _Count = None
    input_tokens: _Count = None
    completion_tokens: _Count = None
    output_tokens: _Count = None
    total_tokens: _Count = None
    cached_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None

    def counts(self) -> Counts:
        prompt, cached = self.prompt_tokens, self.cached_tokens
        output = self.output_tokens if self.completion_tokens is None else self.completion_tokens
        if details := self.prompt_tokens_details or self.input_tokens_details:
            cached = details.cached_tokens
        elif self.cache_read_input_tokens is not None:
            cached = self.cache_read_input_tokens
        if prompt is None and self.input_tokens is not None:
            # The Messages API splits the prompt in three.
            prompt = self.input_tokens + (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        elif prompt is None and output is None:
            prompt = self.total_tokens
        return Counts(prompt, cached, output)


class _Holder(Struct):
    usage: _Usage | None = None
    billed_units: _Usage | None = None


class _Document(Struct):
    usage: _Usage | None = None
    meta_info: _Usage | None = None
    response: _Holder | None = None
    message: _Holder | None = None
    meta: _Holder | None = None
    index: int | None = None

    def counts(self) -> Counts | None:
        usage = self.usage or self.meta_info
        if usage is None and (holder := self.response or self.message or self.meta):
            usage = holder.usage or holder.billed_units
        return None if usage is None else usage.counts()


_Reply = _Document | list[_Document]
_decode = msgspec.json.Decoder(_Reply).decode
_usages = re.compile(rb'"usage"\s*:\s*\{(?:[^{}]|\{[^{}]*\})*\}').findall


def read_counts(document: bytes) -> dict[int, Counts]:
    """By the number of the sequence, which is 0 unless the API counts each sequence of a batch by itself."""
    try:
        parsed = _parse(document)
    except (ValueError, RecursionError):
        return {}
    if isinstance(parsed, list):
        return {index: counts for index, each in enumerate(parsed) if (counts := each.counts())}
    counts = parsed.counts()
    return {} if counts is None else {(parsed.index or 0) if parsed.meta_info else 0: counts}


def last_usage(end: bytes) -> bytes:
    """For a reply that is too large to parse: a document with only the last `usage` in its final bytes."""
    return b"{%b}" % b"".join(_usages(end)[-1:])


def _parse(document: bytes) -> _Reply:
    try:
        parsed: _Reply = _decode(document)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # Engines write with Python's own encoder too, which allows -Infinity and half of a surrogate pair.
        parsed = msgspec.convert(json.loads(document), _Reply)
    return parsed
