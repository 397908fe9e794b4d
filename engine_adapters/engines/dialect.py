"""The ways in which engines differ when they turn a request into a prompt. `engine_adapters.chat` acts on them."""

from dataclasses import dataclass
from typing import Literal

from engine_adapters.profile import Version


@dataclass(frozen=True, slots=True)
class Dialect:
    """The rules shared by releases that make the same ids of a request, named after the first of them.

    The defaults hand a chat to its template much as it came.
    """

    engine: str
    release: Version

    # Fields of a request
    reads_token_options: bool = False
    """Whether `add_special_tokens` and `truncate_prompt_tokens` count."""
    reads_chat_ids: bool = False
    """Whether a chat's `input_ids` take the place of its messages."""
    reads_request_template: bool = False
    """Whether a request may bring its own `chat_template`."""
    template_options: Literal["fields_win", "kwargs_win"] = "fields_win"
    """Which counts when a top-level field, such as `reasoning_effort`, and `chat_template_kwargs` disagree."""
    tokenize_chat_keys: tuple[str, ...] = ()
    """The fields of a chat that /tokenize reads. Empty if it takes no messages."""

    # Messages
    part_separator: str = "\n"
    """Between the text parts of a message, where they are joined."""
    parts_test: Literal["loops_over_content", "mentions_media"] = "loops_over_content"
    """How the engine decides that a template wants content as a list of parts."""
    content_becomes_parts: bool = False
    """A string is first made a list of one part. Joining then leaves out empty parts and puts media first."""
    lowercases_roles: bool = False
    refusal_is_content: bool = False
    """An assistant's `refusal` stands in for its empty content."""
    folds_developer: bool = False
    """Developer messages become system ones under a template that does not know the role."""
    drops_billing_header: bool = False
    short_reasoning: Literal["ignored", "fallback", "preferred"] = "ignored"
    """How a message's `reasoning` ranks with its `reasoning_content`. If preferred, the template gets both keys."""
    reopens_final_assistant: bool = False
    """A final assistant message is tokenized apart if it is to be continued, and otherwise becomes the user's."""
    keeps_reasoned_final: bool = False
    """A final assistant message with reasoning stays the assistant's all the same."""

    # Tools
    tool_shape: Literal["name_first", "description_first", "bare", "as_sent"] = "as_sent"
    tools_follow_choice: bool = False
    """The choice "none" hides every tool, and a named choice hides the others."""
    retries_tool_shape: bool = False
    """If the template refuses the tools, it is tried again with or without their wrappers."""
    call_keys: tuple[str, ...] = ("id", "type", "function")
    """The keys of a tool call, in order."""
    arguments_first: bool = False
    """A tool call's arguments come before its name."""
    forgives_arguments: bool = False
    """Tool-call arguments that are not a JSON object count as an empty one, and not as an error."""

    # /v1/messages
    system_separator: str = "\n"
    """Between system blocks, and between thinking blocks."""
    skips_blank_system: bool = False
    skips_billing_block: bool = False
    skips_empty_text: bool = False
    results_first: bool = False
    """Tool results come before all of the user's text, and their images follow in a user message."""
    checks_late_system: bool = False
    """A system message stays in place only if the template prints it there, and not merely accepts it."""
    tags_late_system: bool = False
    """A system message that cannot stay in place joins the turn before it, and not the first one."""
    thinking_sets_effort: bool = False
    """Disabled thinking becomes the least `reasoning_effort`, and not a switch among the template's arguments."""

    # /v1/responses
    reads_first_part_only: bool = False
    """Of an assistant's content or reasoning, only the first part counts; full reasoning wins over its summary."""
    joins_assistant_texts: bool = False
    """Neighbouring assistant items are one message even if both have text, or both have reasoning."""
    labels_developer: bool = False
    """A developer message becomes a system one with a heading."""
    gathers_system: bool = False
    """System messages that cannot stay in place are merged in front."""
    strict_defaults_false: bool = False
    continues_unfinished_item: bool = False
    responses_add_special_tokens: bool = False

    # DeepSeek's formats, which engines render in code
    reads_enable_thinking: bool = False
    """`enable_thinking` switches thinking as `thinking` does, and the effort "none" switches it off."""
    v32_tools_on_leading_system: bool = False
    """Otherwise they go on a new system message in front."""
    v4_thinks_by_default: bool = False
    v4_efforts: Literal["by_checkpoint", "top_only", "high_by_default", "medium_as_high"] = "high_by_default"
    """Which table gives the text for each `reasoning_effort`."""
    v4_tools_on: Literal["new_system", "leading_system", "first_system"] = "new_system"
    v4_answers_system: bool = False
    """A system turn opens the assistant's, as a user turn does."""
    v4_part_separator: str = "\n"
    v4_result_separator: str = "\n"
    v4_native: bool = False
    """The engine renders DeepSeek-V4 through DeepSeek's native library."""

    @property
    def name(self) -> str:
        return f"{self.engine}-{'.'.join(map(str, self.release))}"
