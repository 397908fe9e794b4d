"""A request of any chat API as the body of /v1/chat/completions that asks for the same reply."""

from coordinator.proxy.continuation.eligibility import forces_call, output_format
from coordinator.proxy.continuation.stream_writer import Original
from engine_adapters.apis import CHAT
from engine_adapters.apis.fields import Body
from engine_adapters.chat.conversation import is_media, text_part
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits

CARRIED_OVER = (
    *("model", "user", "priority", "cache_salt", "extra_key", "lora_path", "vllm_xargs", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "stop_regex", "ignore_eos", "include_stop_str_in_output", "no_stop_trim"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
"""The settings that completions and chats have in common."""

_CHAT_SETTINGS = ("parallel_tool_calls", "include_reasoning", "structured_outputs", "mm_processor_kwargs")
_TOOL_FLAGS = ("strict", "defer_loading")
_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")


def chat_body(original: Original, traits: TemplateTraits) -> Json:
    """With no limit on its output. Raises RenderError, or the errors of a malformed body."""
    api, body = original.api, dict(original.body)
    if api is CHAT:
        return {key: value for key, value in body.items() if key not in _LIMITS}
    chat, settings = api.as_chat(body, original.dialect, traits), api.sampling(body)
    chat |= {key: settings.get(key) for key in (*CARRIED_OVER, *_CHAT_SETTINGS)}
    chat["messages"] = [_message(message) for message in chat["messages"]]
    chat["tools"] = [_tool(tool) for tool in chat["tools"] or ()] or None
    choice = chat["tool_choice"] or ("required" if forces_call(body) else "auto")
    chat["tool_choice"] = chat["tools"] and _by_full_name(choice, chat["tools"], original.dialect.namespace_separator)
    chat["response_format"] = _response_format(output_format(body))
    if isinstance(asked := body.get("tool_choice"), dict) and asked.get("disable_parallel_tool_use"):
        chat["parallel_tool_calls"] = False
    if isinstance(thinking := body.get("thinking"), dict) and original.dialect.thinking_sets == "effort":
        chat["thinking_token_budget"] = thinking.get("budget_tokens")
    return _given(chat)


def has_media(chat: Json) -> bool:
    lists = (content for message in chat["messages"] if isinstance(content := message.get("content"), list))
    return any(is_media(part) for parts in lists for part in parts)


def _given(fields: Body) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _message(message: Json) -> Json:
    content = message.get("content")
    return _given(message) | ({"content": list(map(_part, content))} if isinstance(content, list) else {})


def _tool(tool: Json) -> Json:
    """An engine may print a function's keys in the order sent, so a null stays wherever a chat takes one."""
    function = {key: value for key, value in tool["function"].items() if value is not None or key not in _TOOL_FLAGS}
    return tool | {"function": function}


def _by_full_name(choice: Json | str, tools: list[Json], separator: str | None) -> Json | str:
    """A response may choose a tool of a namespace by its short name, which a chat does not know."""
    names = [tool["function"]["name"] for tool in tools]
    if isinstance(choice, str) or not separator or (short := choice["function"]["name"]) in names:
        return choice
    return choice | {"function": {"name": next((name for name in names if name.endswith(separator + short)), short)}}


def _part(part: Json) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return text_part(text)
        case {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": _given({"url": url, "detail": part.get("detail")})}
        case {"source": {"type": "base64", "media_type": media_type, "data": data}}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case {"source": {"url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
    return part


def _response_format(asked: Body | None) -> Body | None:
    if asked is None or asked.get("type") != "json_schema":
        return asked
    schema = {"name": asked.get("name") or "reply", "schema": asked.get("schema"), "strict": asked.get("strict")}
    return {"type": "json_schema", "json_schema": _given(schema)}
