"""What it takes to write the rest of a broken stream in the API, and under the id, that its beginning had."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import EngineProfile

Event = dict[str, Any]


class NotContinuable(Exception):
    """A reply cannot be continued. The text says why, and is shown to the client."""


class Original(NamedTuple):
    """The client's request whose reply broke off, and what is known of the engine that was writing it."""

    api: Api
    body: Body
    prompt_ids: list[int]
    """As far as they are known."""
    encode: Callable[[str], list[int]]
    """Tokenizes generated text."""
    profile: EngineProfile
    dialect: Dialect
    prompt_tokens: int
    parses_reasoning: bool = False
    """Whether the engine is known to. One that is not may do so all the same."""
    max_model_len: int | None = None

    @property
    def knows_prompt(self) -> bool:
        return len(self.prompt_ids) == self.prompt_tokens


class ReplyUsage(NamedTuple):
    """The token counts of the whole reply, over all its attempts."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None

    def openai(self, input_key: str = "prompt_tokens", output_key: str = "completion_tokens") -> Event:
        usage: Event = {input_key: self.prompt_tokens, output_key: self.output_tokens}
        usage["total_tokens"] = self.prompt_tokens + self.output_tokens
        if self.cached_tokens is not None:
            usage[f"{input_key}_details"] = {"cached_tokens": self.cached_tokens}
        return usage


class StreamWriter(ABC):
    """Reads the events that a client was sent in one API, and writes those that must follow."""

    sent_text: str
    """What the client had been sent when the stream broke."""
    sent_ids: Sequence[int] = ()
    """The engine's own ids of its output, where its events give them."""
    finish_reason: str | None = None
    """Set if the client had been sent one."""

    @abstractmethod
    def __init__(self, original: Original, events: Sequence[Event]) -> None:
        """Raises NotContinuable. The caller turns the errors of an event that lacks a field into that too."""

    def match_ids_to_text(self, decode: Callable[[Sequence[int]], str]) -> None:  # noqa: B027
        """Makes `sent_ids`, if there are any, spell `sent_text`."""

    @abstractmethod
    def delta(self, text: str, finish_reason: str | None, stop_reason: object) -> bytes:
        """The events for the next piece of text. The last piece has a `finish_reason`."""

    @abstractmethod
    def end(self, finish_reason: str, stop_reason: object, usage: ReplyUsage) -> bytes:
        """The events that close the stream."""
