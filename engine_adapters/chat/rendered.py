"""What stands between a request and its ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine_adapters.chat.conversation import MEDIA

MEDIA_TOKENS = 512
"""A guess at one image's length. The true one depends on the model and the image's size."""
CHARS_PER_TOKEN = 4


class Segment(NamedTuple):
    """Text that the engine tokenizes on its own."""

    text: str
    literal: bool = False
    """Whether markers in it are spelt out like any other text."""


@dataclass(slots=True)
class Rendered:
    segments: Sequence[Segment] = ()
    before: Sequence[int] = ()
    """Ids in front of the text: the tokenizer's special tokens, or all of a prompt that came as ids."""
    after: Sequence[int] = ()
    unknown_tokens: int = 0
    """An estimate of what follows the segments, from the first image on."""
    kept: slice | None = None
    """The ids that survive truncation."""


def cut_at_media(segments: Sequence[Segment]) -> tuple[Sequence[Segment], int]:
    """The segments up to the first image, and an estimate of the tokens from there on."""
    for index, segment in enumerate(segments):
        if (at := segment.text.find(MEDIA)) >= 0:
            rest = "".join([segment.text[at:], *(later.text for later in segments[index + 1 :])])
            estimate = rest.count(MEDIA) * MEDIA_TOKENS + len(rest) // CHARS_PER_TOKEN
            return [*segments[:index], segment._replace(text=segment.text[:at])], estimate
    return segments, 0
