"""What the timed back end says: each token is a function of all the token ids before it."""

import zlib
from array import array

from tokenizers import Tokenizer

_WORDS = """time year people way day man thing world life hand part child eye place work week case point number group
problem fact water room mother area money story month book job word business side kind head house service friend father
power hour game line end member law car city name team minute idea body back face level office door health art war"""


class Script:
    """Makes up output in whole words that tokenize back to themselves, so that replies can be continued."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        def encode(text: str) -> list[int]:
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

        lead = encode("the")
        self.words = []
        for word in _WORDS.split():
            *head, token = encode(f"the {word}")
            if head == lead and tokenizer.decode([*lead, token]).endswith(f" {word}"):
                self.words.append(token)
        # A toy vocabulary may have no such words.
        self.words = self.words or list(range(tokenizer.get_vocab_size()))[-64:]

    @staticmethod
    def digest(token_ids: list[int], before: int = 0) -> int:
        return zlib.crc32(array("I", token_ids), before)

    def token_after(self, digest: int) -> int:
        return self.words[(digest * 0x9E3779B1 >> 20) % len(self.words)]

    def continuation(self, token_ids: list[int], count: int) -> list[int]:
        """The `count` tokens that any timed worker generates after `token_ids`."""
        digest, output = self.digest(token_ids), []
        for _ in range(count):
            output.append(self.token_after(digest))
            digest = self.digest(output[-1:], digest)
        return output
