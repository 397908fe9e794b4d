"""Decides whose token ids to trust for an instance, from the same prompts tokenized here and there."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from coordinator.core.fleet import TokenSource


class Sample(NamedTuple):
    """One test prompt's token ids, from our tokenizer and from the engine's."""

    route: str
    local: list[int] | None
    engine: list[int] | None
    local_error: str | None = None


class TokenVerdict(NamedTuple):
    """Whose token ids to use for an instance, and why."""

    source: TokenSource = "local"
    dialect_suffix: str = ""
    """Engines that gave the same ids share it, so one call to /tokenize serves them all."""
    compared: int = 0
    warning: str | None = None
    may_improve: bool = False
    """No tokenizer loaded here, which a later try can change."""
    differs_on: str | None = None
    """The route of the first prompt that disagreed: a completion points to the tokenizer, a chat to the template."""


def judge_tokens(samples: Sequence[Sample]) -> TokenVerdict:
    answered = [sample for sample in samples if sample.engine is not None]
    digest = hashlib.sha256(repr([sample.engine for sample in samples]).encode()).hexdigest()[:12]
    if all(sample.local is None for sample in samples):
        cause = next((sample.local_error for sample in samples if sample.local_error), "none is known")
        action = "using the engine's /tokenize" if answered else "the engine has no /tokenize, so routing is by content"
        warning = f"no local tokenizer ({cause}); {action}; set the model's tokenizer"
        return TokenVerdict("engine" if answered else "none", f"#{digest}" if answered else "", 0, warning, True)
    for sample in answered:
        if sample.local != sample.engine:
            warning = (
                f"our token ids disagree with the engine's on a {sample.route} prompt ({_difference(sample)}); using "
                "its /tokenize, which costs a call for each request; check the model's tokenizer and chat_template"
            )
            return TokenVerdict("engine", f"#{digest}", len(answered), warning, differs_on=sample.route)
    return TokenVerdict(compared=len(answered))


def _difference(sample: Sample) -> str:
    if sample.local is None or sample.engine is None:
        return sample.local_error or "we could not tokenize it"
    pairs = zip(sample.local, sample.engine, strict=False)
    shorter = min(len(sample.local), len(sample.engine))
    position = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), shorter)
    return f"from token {position}; {len(sample.local)} tokens here, {len(sample.engine)} there"
