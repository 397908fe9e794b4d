"""The shapes of replies: OpenAI's two as vLLM writes them, and SGLang's /generate."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from engine_adapters.npu_worker.api.exchange import Json
from engine_adapters.npu_worker.api.options import Options
from engine_adapters.npu_worker.dispatcher import Dispatcher
from engine_adapters.npu_worker.request import Output


@dataclass(slots=True)
class Choice:
    """One sequence of a reply: its prompt and its output so far."""

    index: int
    prompt: list[int]
    total: Output = field(default_factory=lambda: Output([]))
    """All its outputs so far, as one."""


class Reply(ABC):
    """Formats outputs as one API's reply, whole or as stream events."""

    id_prefix: ClassVar[str]

    def __init__(
        self, request_id: str, model: str, options: Options, choices: list[Choice], dispatcher: Dispatcher, batch: bool
    ) -> None:
        self.id = self.id_prefix + request_id
        self._model = model
        self._options = options
        self._choices = choices
        self._tokenizer = dispatcher.renderer.tokenizer
        self._knows_cache = dispatcher.info.publishes_events
        self._batch = batch
        self._created = int(time.time())

    @property
    def callback_id(self) -> str:
        """What a decode worker calls this request when it asks the router for a prefill."""
        return self.id

    @abstractmethod
    def add_events(self, events: list[Json], choice: Choice, output: Output) -> None:
        """`output` is already part of `choice.total`."""

    @abstractmethod
    def whole(self) -> object: ...

    def last_events(self) -> list[Json]:
        return []

    def _token_text(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))


class _OpenAiReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def last_events(self) -> list[Json]:
        if not self._options.stream_options.include_usage:
            return []
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}]

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self._model, "choices": choices}

    def _chunk(self, choice: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._options.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _whole(self, choices: list[Json]) -> Json:
        params = self._choices[0].total.kv_transfer_params
        return self._envelope(self.whole_object, choices) | {"usage": self._usage(), "kv_transfer_params": params}

    def _usage(self) -> Json:
        prompts = self._choices[:: self._options.n]
        prompt_tokens = sum(len(choice.prompt) for choice in prompts)
        output_tokens = sum(len(choice.total.token_ids) for choice in self._choices)
        details = {"cached_tokens": sum(choice.total.cached_tokens for choice in prompts)}
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "completion_tokens": output_tokens,
            "prompt_tokens_details": details if self._knows_cache else None,
        }


class CompletionReply(_OpenAiReply):
    """A reply to /v1/completions."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    @property
    def callback_id(self) -> str:
        return f"{self.id}-0"

    def add_events(self, events: list[Json], choice: Choice, output: Output) -> None:
        events.append(self._chunk(self._choice(choice, output)))

    def whole(self) -> Json:
        return self._whole([self._choice(choice, choice.total) for choice in self._choices])

    def _choice(self, choice: Choice, output: Output) -> Json:
        with_ids = self._options.return_token_ids
        first = len(output.token_ids) == len(choice.total.token_ids)
        return {
            "index": choice.index,
            "text": output.text,
            "logprobs": self._logprobs(choice, output) if output.logprobs else None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "prompt_token_ids": choice.prompt if with_ids and first else None,
            "token_ids": output.token_ids if with_ids else None,
        }

    def _logprobs(self, choice: Choice, output: Output) -> Json:
        entries = output.logprobs or []
        texts = [self._token_text(token) for token in output.token_ids]
        offset, offsets = len(choice.total.text) - len(output.text), []
        for text in texts:
            offsets.append(offset)
            offset += len(text)
        return {
            "text_offset": offsets,
            "token_logprobs": [entry.logprob for entry in entries],
            "tokens": texts,
            "top_logprobs": [
                {self._token_text(token): logprob for token, logprob in entry.top} | {text: entry.logprob}
                for text, entry in zip(texts, entries, strict=False)
            ],
        }


class ChatReply(_OpenAiReply):
    """A reply to /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def add_events(self, events: list[Json], choice: Choice, output: Output) -> None:
        if len(output.token_ids) == len(choice.total.token_ids):
            delta = {"role": "assistant", "content": ""}
            opening = self._chunk({"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None})
            events.append(opening | self._prompt_ids())
        events.append(self._chunk(self._choice(choice, output, "delta", {"content": output.text})))

    def whole(self) -> Json:
        choices = [
            self._choice(choice, choice.total, "message", {"role": "assistant", "content": choice.total.text})
            for choice in self._choices
        ]
        return self._whole(choices) | self._prompt_ids()

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._choices[0].prompt if self._options.return_token_ids else None}

    def _choice(self, choice: Choice, output: Output, key: str, message: Json) -> Json:
        return {
            "index": choice.index,
            key: message,
            "logprobs": self._logprobs(output) if output.logprobs else None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "token_ids": output.token_ids if self._options.return_token_ids else None,
        }

    def _logprobs(self, output: Output) -> Json:
        content = [
            self._logprob(token, entry.logprob) | {"top_logprobs": [self._logprob(*pair) for pair in entry.top]}
            for token, entry in zip(output.token_ids, output.logprobs or [], strict=False)
        ]
        return {"content": content}

    def _logprob(self, token: int, logprob: float) -> Json:
        text = self._token_text(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}


class GenerateReply(Reply):
    """A reply to SGLang's /generate, in which each stream event repeats all the output so far."""

    id_prefix = ""

    def add_events(self, events: list[Json], choice: Choice, output: Output) -> None:
        events.append(self._item(choice) | ({"index": choice.index} if self._batch else {}))

    def whole(self) -> object:
        items = [self._item(choice) for choice in self._choices]
        return items if self._batch else items[0] | {"kv_transfer_params": self._choices[0].total.kv_transfer_params}

    def _item(self, choice: Choice) -> Json:
        total = choice.total
        finish: Json | None = None
        if total.finish_reason == "length":
            finish = {"type": "length", "length": len(total.token_ids)}
        elif total.finish_reason is not None:
            last_token = total.token_ids[-1] if total.token_ids else None  # MindIE can stop without one.
            finish = {"type": total.finish_reason, "matched": total.stop_reason or last_token}
        meta: Json = {
            "id": self.id,
            "finish_reason": finish,
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": len(total.token_ids),
        }
        if self._knows_cache:
            meta["cached_tokens"] = total.cached_tokens
        if total.logprobs:
            pairs = zip(total.token_ids, total.logprobs, strict=False)
            meta["output_token_logprobs"] = [(entry.logprob, token, None) for token, entry in pairs]
            meta["output_top_logprobs"] = [[(p, token, None) for token, p in entry.top] for entry in total.logprobs]
        return {"text": total.text, "output_ids": list(total.token_ids), "meta_info": meta}
