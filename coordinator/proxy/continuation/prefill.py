"""How an engine's chat route is told the beginning of the reply that it is to go on with."""

import contextlib
from collections.abc import Iterator

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.chat_body import has_media
from coordinator.proxy.continuation.chat_writer import SentOutput
from coordinator.proxy.continuation.eligibility import follows_grammar
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original
from engine_adapters.apis.fields import REMOVE, Edits
from engine_adapters.chat.dialects import dialect_of
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.chat.routes import id_prompts
from engine_adapters.chat.tools import Json
from engine_adapters.chat.unfinished import ReasoningMarks, continuing, outline, reasoning_marks, renders_as

_NEED_RENDERING = ("truncate_prompt_tokens", "return_prompt_text")


@contextlib.contextmanager
def rendering() -> Iterator[None]:
    """Turns a failure to render the request into NotContinuable."""
    try:
        yield
    except (RenderError, LookupError, TypeError, AttributeError, OverflowError):
        raise NotContinuable("its prompt cannot be rendered here") from None


class Prefill:
    """What the client has been sent, as the model wrote it. It never ends inside a tool call.

    So the next engine's parsers have only to tell from their prompt whether reasoning is still open, as they must for
    any prefilled reply.
    """

    def __init__(self, original: Original, chat: Json, renderer: ChatRenderer, sent: SentOutput) -> None:
        """Raises NotContinuable."""
        self._original = original
        self._chat = chat
        self._renderer = renderer
        self.reasoning, self.text = sent.reasoning, sent.text
        if follows_grammar(chat):
            # A grammar begins where reasoning ends, so until then there is no state to lose.
            if self.text.strip():
                raise NotContinuable("part of its structured output had been sent")
            self.text = ""
        with rendering():
            self._outline = chat | {"messages": outline(chat["messages"])}
            self.marks = self._find_marks() if self.reasoning or self.text else None
        self._written = self.marks.written(self.reasoning, self.text) if self.marks else self.text
        self.ids = original.encode(self._written) if self._written else []
        self.given_tokens: int | None = None
        """The length of the whole prompt, if the latest engine was given it as ids."""

    def edits_for(self, instance: Instance) -> Edits:
        """To the chat's body. Raises NotContinuable if this instance has no way to be told."""
        self.given_tokens = None
        if not self._written:
            return {}
        dialect, verbatim = dialect_of(instance.dialect), {"content": self._written}
        # A chat that brings its own token ids has its messages ignored.
        if id_prompts("chat", self._chat, dialect) is None:
            # Some templates write a space of their own after the role, where the model wrote it as part of a word.
            unspaced = {"content": self._written.removeprefix(" ")}
            for final in (verbatim, {"reasoning_content": self.reasoning, "content": self.text}, unspaced):
                if renders_as(self._renderer, self._outline, final, dialect, self._written):
                    return continuing(self._chat, final)
        # Many templates cannot leave reasoning open, and some formats close every message.
        ids_field = instance.profile.chat_ids_field
        if not ids_field or not self._original.knows_prompt or has_media(self._chat):
            raise NotContinuable("the engine can take its beginning neither through the chat template nor as token ids")
        self.given_tokens = self._original.prompt_tokens + len(self.ids)
        value: object = self._original.prompt_ids + self.ids
        for key in reversed(ids_field[1:]):
            value = {key: value}
        # The messages are no longer rendered, but parsers read the last one and count the earlier tool calls.
        return continuing(self._outline, verbatim) | {ids_field[0]: value} | dict.fromkeys(_NEED_RENDERING, REMOVE)

    def _find_marks(self) -> ReasoningMarks | None:
        """None if the reply has no reasoning to mark."""
        if self._renderer.speaks_harmony:
            raise NotContinuable("the parser of this model cannot begin in the middle of a reply")
        if self._chat.get("continue_final_message") or self._chat.get("add_generation_prompt") is False:
            raise NotContinuable("its request had itself begun the reply")
        if self._chat.get("include_reasoning") is False:
            raise NotContinuable("its reasoning was kept from the client")
        if not (self.reasoning or self._original.parses_reasoning or self.text[0].isspace()):
            return None
        marks = reasoning_marks(self._renderer, self._outline, self._original.dialect)
        if marks and not self.reasoning:
            # If the prompt opened the reasoning, the model can only have closed it at once.
            was_empty = marks.may_precede(self.text) if marks.opening else self._original.parses_reasoning
            return marks if was_empty else None
        if self.reasoning and marks is None:
            raise NotContinuable("the chat template does not show how this model marks its reasoning")
        return marks
