"""Text to packed ids: through fastokens where it agrees with the tokenizers library, else through that library."""

import contextlib
import logging
import os
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from coordinator.core.blocks import ID_BYTES, pack_ids
from coordinator.tokenizer.prompt import TokenizeError
from engine_adapters.chat.renderer import ChatRenderer

log = logging.getLogger(__name__)

_SINGLE_THREADED = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "FASTOKENS_SPIN_US": "0",
}
_LONG_S = "\u017f"
"""The tokenizers library takes it for the s of a contraction where a pattern ignores case, and fastokens does not."""
_SAMPLES = (
    "",
    " ",
    "It's 06:40; they'LL say I'm late. We've 1234567890 mm, 3.14e-10 and ١٢٣ or ½².",
    "def tide(x):\r\n\tif x:\n\n\n        return {'a': [1,2]}  # ok   \n \n",
    "潮汐表，明天。ひらがなカタカナ 한국어 Приливы المد והגאות ज्वार น้ำขึ้น",
    "e\u0301 é Å ﬁ Ａ１ ǅ İß 🌊👩\u200d👩\u200d👧🇬🇧 \u00a0\u2003\u2028\u3000\ufeff\u200b\x00\x1c\x7f\x85\ufffd",
    "camelCaseHTTPServer snake_case __init__ https://example.com/a?b=c&d=%20 " + "a" * 300 + " " * 70 + "=" * 90,
)


def use_one_thread() -> None:
    """Both libraries' thread pools spend more CPU than they save on texts of a request's size."""
    for name, value in _SINGLE_THREADED.items():
        os.environ.setdefault(name, value)


class TokenizerBackend:
    """Turns texts into packed ids with the fastest library that gives the right ones."""

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        self._fast = _checked_fastokens(renderer)

    @property
    def name(self) -> str:
        return "tokenizers" if self._fast is None else "fastokens"

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Each text on its own, with no special tokens. The GIL is released meanwhile."""
        if self._fast is not None and not any(_LONG_S in text for text in texts):
            # It refuses some texts that the renderer takes, such as those with escaped markers.
            with contextlib.suppress(ValueError):
                return _encode_fast(self._fast, texts)
        if self._fast is not None and len(texts) > 1:
            return [self.encode([text])[0] for text in texts]
        try:
            return [pack_ids(self._renderer.segment_ids(text)) for text in texts]
        except Exception as error:
            raise TokenizeError(
                f"the text cannot be tokenized; is it valid Unicode? ({type(error).__name__})"
            ) from None


def _encode_fast(fast: Any, texts: Sequence[str]) -> list[bytes]:
    ids, offsets = fast.encode_batch_flat(texts)
    if len(texts) == 1:
        return [ids]
    bounds = struct.unpack(f"<{len(texts) + 1}Q", offsets)
    return [ids[start * ID_BYTES : end * ID_BYTES] for start, end in pairwise(bounds)]


def _checked_fastokens(renderer: ChatRenderer) -> Any:
    added = [token.content for token in renderer.tokenizer.get_added_tokens_decoder().values()]
    samples = [*_SAMPLES, "".join(_SAMPLES), *(f"{token}a {token} \n{token}{token}b" for token in added)]
    try:
        import fastokens

        fast = fastokens.Tokenizer.from_json_str(renderer.definition)
        found = _encode_fast(fast, samples)
    except Exception as error:
        log.info("tokenizing without fastokens, which is absent or refuses this tokenizer: %s", error)
        return None
    if found != [pack_ids(renderer.segment_ids(sample)) for sample in samples]:
        log.info("tokenizing without fastokens, whose ids differ for this tokenizer")
        return None
    return fast
