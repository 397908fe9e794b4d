"""DeepSeek-V3.2's prompt format, which has no Jinja template."""

from engine_adapters.chat.conversation import Chat, ContentStyle, read_chat
from engine_adapters.chat.deepseek_markup import ASSISTANT, BOS, END_THINK, EOS, THINK, USER, calls_text, tools_text
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect

_DEVELOPER_HEAD = "\n\n# The user's message is: "


class DeepSeekV32:
    """Writes a chat in DeepSeek-V3.2's format."""

    def render(self, body: Json, dialect: Dialect, defaults: Json) -> tuple[Chat, list[str]]:
        style = ContentStyle(dialect.part_separator, dialect.part_separator)
        chat = read_chat(body, dialect, style, defaults, tools_follow_choice=False)
        messages, options = chat.messages, chat.options
        if chat.tools and not (dialect.tools_follow_choice and body.get("tool_choice") == "none"):
            if not dialect.v32_tools_on_leading_system or messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0]["content"] += tools_text(chat.tools, "v32")
        thinking = bool(options.get("thinking") or (dialect.reads_enable_thinking and options.get("enable_thinking")))
        if thinking and messages[-1]["role"] == "user":
            messages = [message for message in messages if message["role"] != "developer"]

        parts = _write(messages, thinking)
        final_role, answered = messages[-1]["role"], options.get("add_generation_prompt")
        if final_role == "assistant" and options.get("continue_final_message"):
            del parts[-1]
            if not messages[-1]["content"] and "tool_calls" not in messages[-1]:
                # It is the reasoning that goes on.
                return chat, ["".join(parts).removesuffix(END_THINK if thinking else "")]
        elif final_role == "assistant" and answered and not dialect.reopens_final_assistant:
            parts.append(ASSISTANT + (THINK if thinking else END_THINK))
        elif final_role in ("user", "developer") and not answered:
            del parts[-1]
        return chat, ["".join(parts)]


def _write(messages: list[Json], thinking: bool) -> list[str]:
    last = max((at for at, message in enumerate(messages) if message["role"] in ("user", "developer")), default=-1)
    parts = [BOS]
    calls = called_at = 0
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        reasons = thinking and index >= last
        opening = THINK if reasons else END_THINK
        if role == "system":
            parts.append(content)
        elif role in ("user", "developer"):
            parts += (USER, _DEVELOPER_HEAD if role == "developer" else "", content, ASSISTANT + opening)
        elif role == "assistant":
            calls, called_at = len(message.get("tool_calls", ())), index
            parts += (message.get("reasoning_content", "") + END_THINK if reasons else "", content)
            parts += (calls_text(message["tool_calls"], "function_calls") if calls else "", EOS)
        elif role == "tool" and calls and (results := index - called_at) <= calls:
            parts += ("\n\n<function_results>" if results == 1 else "", f"\n<result>{content}</result>")
            parts.append(f"\n</function_results>\n\n{opening}" if results == calls else "")
        else:
            raise RenderError("a message has an unknown role, or is a tool result with no call")
    return parts
