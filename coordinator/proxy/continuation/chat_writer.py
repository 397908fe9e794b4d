"""What the writers of the three chat APIs add to plain text: reasoning and tool calls."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from coordinator.proxy.continuation.stream_writer import NotContinuable, StreamWriter

CALL_WAS_SENT = "part of a tool call had been sent"


class ToolCall(NamedTuple):
    """A call as a chat completion gives it."""

    id: str
    name: str
    arguments: str


class SentOutput:
    """The reasoning that the client has, and the text that followed it."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._text: list[str] = []

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def text(self) -> str:
        return "".join(self._text)

    def add_reasoning(self, piece: str) -> None:
        if piece:
            if self.text.strip():
                raise NotContinuable("its reasoning went on after its text")
            self._text.clear()
            self._reasoning.append(piece)

    def add_text(self, piece: str) -> None:
        self._text.append(piece)


class ChatApiWriter(StreamWriter):
    """A writer for an API whose replies an engine parses. The stream may have broken after any of its events."""

    sent: SentOutput

    @abstractmethod
    def reasoning(self, text: str) -> bytes:
        """The events for the next piece of reasoning."""

    @abstractmethod
    def calls(self, calls: Sequence[ToolCall]) -> bytes:
        """The events for all the reply's tool calls."""
