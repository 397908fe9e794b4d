"""Chats of a model that has a Jinja template."""

import re
from typing import Literal

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine_adapters.chat.content_format import loops_over_content, mentions_media
from engine_adapters.chat.conversation import Chat, ContentStyle, merge_system, read_chat
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.sandbox import print_sums_in_parts, template_sandbox
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect

ContentFormat = Literal["auto", "string", "openai"]

_CUT = "\ufdd0cut\ufdd0"
_LATE_SYSTEM = "a late system message"
_READS_REASONING = re.compile(r"""(\.|\[["']|\.get\(["'])reasoning_content\b""")
_THINK_TAGS = {
    "<|channel|>": ("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>": ("<|channel>thought\n", "<channel|>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "◁think▷": ("◁think▷", "◁/think▷"),
}
"""By the text that gives them away in a template, the tags of models that do not write <think>."""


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
        # Each rendering copies them, which is slow while they are a ChainMap.
        self._compiled.globals = dict(self._compiled.globals)
        self._source = source
        self._special_tokens = special_tokens
        self._has_low_effort = "low_effort" in source and "truncate_history_thinking" in source
        self._knows_developer = '"developer"' in source or "'developer'" in source

    def render(self, body: Json, dialect: Dialect, defaults: Json) -> tuple[Chat, list[str]]:
        style = ContentStyle(dialect.part_separator, dialect.part_separator, self._keeps_parts[dialect.parts_test])
        chat = read_chat(body, dialect, style, defaults, dialect.tools_follow_choice)
        if dialect.folds_developer and not self._knows_developer:
            chat.messages = _without_developer(chat.messages)
        if self._has_low_effort and dialect.sets_low_effort and chat.options.get("reasoning_effort") == "low":
            chat.options.setdefault("low_effort", True)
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

    def traits(self, dialect: Dialect) -> TemplateTraits:
        """All but `least_effort`."""
        tags = (tags for sign, tags in _THINK_TAGS.items() if sign in self._source)
        return TemplateTraits(
            inline_system=self._takes_late_system(dialect),
            shows_references="tool_reference" in self._source and self._keeps_parts[dialect.parts_test],
            reads_reasoning=bool(_READS_REASONING.search(self._source)),
            think_tags=next(tags, TemplateTraits().think_tags),
        )

    def _takes_late_system(self, dialect: Dialect) -> bool:
        """Engines try this in a bare sandbox, so a template that needs transformers' helpers fails too."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        turns = [("system", "t"), ("user", "t"), ("system", _LATE_SYSTEM), ("user", "t")]
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            text = sandbox.from_string(self._source).render(messages=messages, add_generation_prompt=False)
        except Exception:
            return False
        return dialect.late_system == "if_accepted" or (dialect.late_system == "if_printed" and _LATE_SYSTEM in text)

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
        return [
            {key: value for key, value in messages[0].items() if key != "tools"} | {"role": "system"},
            *messages[1:],
        ]
    return merge_system(messages, "\n")
