"""The stream writer of each API whose streams can be continued."""

from coordinator.proxy.continuation.chat import ChatWriter
from coordinator.proxy.continuation.completions import CompletionsWriter
from coordinator.proxy.continuation.generate import GenerateWriter
from coordinator.proxy.continuation.messages import MessagesWriter
from coordinator.proxy.continuation.responses import ResponsesWriter
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original, StreamWriter
from coordinator.proxy.http import sse
from engine_adapters.profile import Route

WRITERS: dict[Route, type[StreamWriter]] = {
    "completions": CompletionsWriter,
    "chat": ChatWriter,
    "messages": MessagesWriter,
    "responses": ResponsesWriter,
    "generate": GenerateWriter,
}


def writer_for(original: Original, transcript: bytes) -> StreamWriter:
    """To follow the events that the client was sent. Raises NotContinuable."""
    events = [fields for fields in map(sse.payload, sse.each_event(transcript)) if fields]
    if (writer := WRITERS.get(original.api.route)) is None:
        raise NotContinuable("streams of this API are not continued")
    if any(map(original.api.closes_as_aborted, events)):
        raise NotContinuable("the engine had already closed it")
    try:
        return writer(original, events)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise NotContinuable("its events have an unexpected form") from None
