"""Turns a request's tokens into text as they arrive, and finds its stop strings."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from engine_adapters.npu_worker.request import Output, Request

_CONTEXT_TOKENS = 4


class Detokenizer:
    """Turns one request's tokens into text, holding back what may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer = tokenizer
        self._sampling = sampling = request.sampling
        # Some tokenizers drop the leading space of a first token, so the end of the prompt goes in front.
        context = request.prompt_token_ids[-_CONTEXT_TOKENS:]
        if tokenizer.decode(context, sampling.skip_special_tokens).endswith("\ufffd"):
            context = []
        self._stream = DecodeStream(context, sampling.skip_special_tokens)
        self._held = ""
        self._tokens = 0

    def fill(self, output: Output) -> None:
        """Sets the output's text. At a stop string it also cuts the output short and marks it finished."""
        sampling = self._sampling
        tokens = output.token_ids
        if output.finish_reason == "stop" and tokens and tokens[-1] in sampling.stop_token_ids:
            output.stop_reason = tokens[-1]
            if not sampling.include_stop_str_in_output:
                tokens = tokens[:-1]
        text, self._held = self._held, ""
        for count, token in enumerate(tokens, 1):
            seen = len(text)
            text += self._step(token)
            self._tokens += 1
            if sampling.stop and self._tokens > sampling.min_tokens and (found := self._find_stop(text, seen)):
                start, stop = found
                output.text = text[: start + len(stop) * sampling.include_stop_str_in_output]
                output.token_ids = tokens[:count]
                output.logprobs = output.logprobs and output.logprobs[:count]
                output.finish_reason, output.stop_reason = "stop", stop
                return
        if sampling.stop and output.finish_reason is None:
            start = min(_partial_match(text, stop) for stop in sampling.stop)
            text, self._held = text[:start], text[start:]
        output.text = text

    def _step(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # A plain Exception, raised when a token changes how the earlier ones decode.
            self._stream = DecodeStream([], self._sampling.skip_special_tokens)
            return self._stream.step(self._tokenizer, token) or ""

    def _find_stop(self, text: str, seen: int) -> tuple[int, str] | None:
        found = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._sampling.stop]
        return min((pair for pair in found if pair[0] >= 0), default=None)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that could still grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
