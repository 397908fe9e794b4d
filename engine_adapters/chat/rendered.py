"""What stands between a request and its ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine_adapters.chat.conversation import MEDIA
from engine_adapters.chat.deepseek_markup import ESCAPE

MEDIA_TOKENS = 512
"""A guess at one image's length. The true one depends on the model and the image's size."""
CHARS_PER_TOKEN = 4
MAX_FOLLOWED_MEDIA = 512
"""In a prompt with more images, the text between them is not tokenized."""


@dataclass(slots=True)
class Rendered:
    """A prompt as text that is ready to be tokenized, with any ids that go around it."""

    segments: Sequence[str] = ()
    """Texts that the engine tokenizes one by one."""
    before: Sequence[int] = ()
    """Ids in front of the text: the tokenizer's special tokens, or all of a prompt that came as ids."""
    after: Sequence[int] = ()
    unknown_tokens: int = 0
    """An estimate of what follows the segments, from the first image on."""
    kept: slice | None = None
    """The ids that survive truncation."""
    after_media: Sequence[str] = ()
    """For each image, the text from it to the next one."""

    @property
    def text(self) -> str:
        return "".join(self.segments).replace(ESCAPE, "")


def cut_at_media(segments: Sequence[str]) -> tuple[Sequence[str], int, Sequence[str]]:
    """The segments up to the first image, an estimate of the tokens from there on, and the text after each image."""
    for index, segment in enumerate(segments):
        if (at := segment.find(MEDIA)) >= 0:
            rest = "".join([segment[at:], *segments[index + 1 :]])
            images = rest.count(MEDIA)
            texts = rest.split(MEDIA)[1:] if images <= MAX_FOLLOWED_MEDIA else []
            return [*segments[:index], segment[:at]], images * MEDIA_TOKENS + len(rest) // CHARS_PER_TOKEN, texts
    return segments, 0, ()
