"""Chats of a model that has a Jinja template."""

from typing import Literal

from jinja2 import TemplateSyntaxError

from engine_adapters.chat.content_format import loops_over_content, mentions_media
from engine_adapters.chat.conversation import Chat, ContentStyle, merge_system, read_chat
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.sandbox import print_sums_in_parts, template_sandbox
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

ContentFormat = Literal["auto", "string", "openai"]

_CUT = "\ufdd0cut\ufdd0"


class Template:
    """Writes a chat through a model's Jinja template."""

    def __init__(self, source: str, special_tokens: Json, content_format: ContentFormat) -> None:
        sandbox = template_sandbox()
        try:
            tree = sandbox.parse(source)
            loops = loops_over_content(tree) if content_format == "auto" else content_format == "openai"
            self._keeps_parts = {"loops_over_content": loops, "mentions_media": mentions_media(source, tree)}
            print_sums_in_parts(tree)
            self._compiled = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except TemplateSyntaxError as error:
            raise RenderError(f"the chat template, line {error.lineno}: {error.message}") from None
        self._special_tokens = special_tokens
        self._knows_developer = '"developer"' in source or "'developer'" in source

    def render(self, body: Json, dialect: Dialect, defaults: Json) -> tuple[Chat, list[str]]:
        style = ContentStyle(dialect.part_separator, dialect.part_separator, self._keeps_parts[dialect.parts_test])
        chat = read_chat(body, dialect, style, defaults, dialect.tools_follow_choice)
        if dialect.folds_developer and not self._knows_developer:
            chat.messages = _without_developer(chat.messages)
        if chat.options.get("continue_final_message"):
            return chat, [self._continued(chat)]
        if not (dialect.retries_tool_shape and chat.tools):
            return chat, [self._text(chat, chat.tools)]

        bare = [tool["function"] for tool in chat.tools]
        first, second = (bare, chat.tools) if dialect.tool_shape == "bare" else (chat.tools, bare)
        try:
            return chat, [self._text(chat, first)]
        except RenderError:
            return chat, [self._text(chat, second)]

    def _text(self, chat: Chat, tools: list[Json] | None) -> str:
        variables = {**self._special_tokens, "documents": None, "tools": tools, **chat.options}
        variables["messages"] = chat.messages
        variables.pop("continue_final_message", None)
        try:
            return self._compiled.render(variables)
        except Exception as error:
            raise RenderError(f"the chat template refused the messages ({type(error).__name__})") from None

    def _continued(self, chat: Chat) -> str:
        """The text up to the end of the final message. A space after the mark shows whether the template trims."""
        final = chat.messages[-1]
        holder, key = (final, "content") if isinstance(final["content"], str) else (final["content"][-1], "text")
        holder[key] += f"{_CUT} "
        text, found, rest = self._text(chat, chat.tools).rpartition(_CUT)
        if not found:
            raise RenderError("the chat template drops the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()


def _without_developer(messages: list[Json]) -> list[Json]:
    roles = [message["role"] for message in messages]
    if "developer" not in roles:
        return messages
    if {"system", "developer"}.isdisjoint(roles[1:]):
        return [messages[0] | {"role": "system"}, *messages[1:]]
    return merge_system(messages, "\n")
