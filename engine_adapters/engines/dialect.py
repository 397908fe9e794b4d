"""The ways in which engines differ when they turn a request into a prompt. `engine_adapters.chat` acts on them."""

from dataclasses import dataclass
from typing import Literal

from engine_adapters.profile import Route, Version


@dataclass(frozen=True, slots=True)
class Dialect:
    """The rules shared by releases that make the same ids of a request, named after the first of them.

    The defaults hand a chat to its template much as it came.
    """

    engine: str
    release: Version
    reasoning_parser: bool = False
    """Whether the server has one. It is set, by `dialect_name`, only where that changes a prompt."""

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
    tokenize_needs_kwargs: bool = False
    """/tokenize ignores fields such as `reasoning_effort`, so they go among its `chat_template_kwargs`."""
    sets_low_effort: bool = False
    """The effort "low" sets `low_effort` for a template that has that argument."""

    # Messages
    part_separator: str = "\n"
    """Between the text parts of a message, where they are joined."""
    parts_test: Literal["loops_over_content", "mentions_media"] = "loops_over_content"
    """How the engine decides that a template wants content as a list of parts."""
    content_becomes_parts: bool = False
    """A string is first made a list of one part. Joining then leaves out empty parts and puts media first."""
    keeps_part_extras: bool = False
    """Unknown keys of a text part, such as `cache_control`, reach the template."""
    references_are_text: bool = False
    """Where parts are joined, a `tool_reference` counts as its tool's name, and not as nothing."""
    drops_user_name: bool = False
    developer_has_tools: bool = False
    """A developer message gets a `tools` key."""
    reads_phase: bool = False
    """An assistant's `phase` reaches the template."""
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
    defer_loading: Literal["ignored", "if_set", "always"] = "ignored"
    """When a tool's wrapper has this key. A release that ignores it does not know `tool_reference` either."""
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
    skips_billing_block: bool = False
    skips_empty_text: bool = False
    late_system: Literal["merged", "if_accepted", "if_printed"] = "if_printed"
    """What a template must do with a system message after the first turn, for it to stay in place."""
    late_system_is_turn: bool = False
    """One that stays is converted like any other turn. One that does not is stripped, and dropped if blank."""
    tags_late_system: bool = False
    """One that cannot stay joins the turn before it, and not the first one."""
    clears_system: bool = False
    """One with `clear_at` is dropped once a user message follows it."""
    tool_results: Literal["in_place", "first", "first_references_apart"] = "in_place"
    """`first`: they precede all of the user's text, each with its references leading and its images following."""
    reads_search_results: bool = False
    earlier_thinking: Literal["dropped", "reasoning", "tagged", "tagged_unless_read"] = "reasoning"
    """`tagged`: it leads the content, between the model's tags, and is dropped if there is no reasoning parser.
    `tagged_unless_read`: the same, but a template that reads `reasoning_content` gets it there."""
    thinking_sets: Literal["nothing", "effort", "switch"] = "switch"
    """`effort`: disabled thinking is the least `reasoning_effort`. `switch`: a template argument, given a parser."""
    reads_tool_changes: bool = False
    """Whether `tool_addition` and `tool_removal` blocks change the list of tools."""
    describes_every_tool: bool = False
    """A missing description becomes an empty one."""
    messages_strict: Literal["ignored", "as_sent", "default_false"] = "as_sent"
    defers_on_wrapper: bool = False
    """A tool's `defer_loading` goes on its wrapper too."""

    # /v1/responses
    reads_first_part_only: bool = False
    """Of an assistant's content or reasoning, only the first part counts; full reasoning wins over its summary."""
    joins_assistant_texts: bool = False
    """Neighbouring assistant items are one message even if both have text, or both have reasoning."""
    joins_output_parts: bool = False
    """The parts of a tool's output are joined with nothing between them."""
    responses_developer: Literal["kept", "system", "labelled"] = "kept"
    """`labelled`: a developer message becomes a system one with a heading."""
    gathers_system: Literal["never", "if_needed", "always"] = "never"
    """When all system messages are merged in front. `if_needed`: if they cannot stay in place."""
    default_effort: str | None = None
    """For a `reasoning` object that names none."""
    packed_reasoning_prefix: str | None = None
    """Marks an `encrypted_content` that is the engine's own compressed reasoning."""
    continues_unfinished_item: bool = False
    responses_add_special_tokens: bool = False
    responses_forgive_arguments: bool = False
    responses_strict_false: bool = False
    """A function that does not say is marked as not strict."""
    responses_defer: bool = False
    """A function keeps its `defer_loading`."""
    namespace_separator: str | None = None
    """Between a namespace's name and its tool's. None if the tools of a namespace are not shown."""
    custom_payload: str | None = None
    """The description of a custom tool's one parameter. None if custom tools are not shown."""
    grammar_heading: str = ""
    """Leads a custom tool's grammar in its description; {} is the syntax."""
    full_custom_tools: bool = False
    """Custom tools can be deferred, and can be in a namespace."""
    reads_tool_search: bool = False
    """Whether it knows the `tool_search` tool, its items, and `additional_tools`."""

    # gpt-oss
    harmony_routes: frozenset[Route] = frozenset()
    """Routes that are rendered in Harmony. The others use the model's template."""
    tokenize_uses_harmony: bool = False
    harmony_items: Literal["channelled", "plain"] = "channelled"
    """`plain`: an item gets a channel only if it names one, and no message is taken for the instructions."""
    harmony_result_channel_first: bool = False
    """A tool result names its channel before its recipient, as the oss-harmony fork writes it."""
    harmony_keeps_empty_reasoning: bool = False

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
        return f"{self.engine}-{'.'.join(map(str, self.release))}{'-reasoning' if self.reasoning_parser else ''}"
