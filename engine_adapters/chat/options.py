"""The arguments that an engine gives a chat template: the server's defaults, then the request's."""

from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.engines.dialect import Dialect


def chat_options(body: Json, dialect: Dialect, defaults: Json) -> Json:
    sent = body.get("chat_template_kwargs") or {}
    if not isinstance(sent, dict):
        raise RenderError('"chat_template_kwargs" must be an object')
    return (_fields_win if dialect.template_options == "fields_win" else _kwargs_win)(body, sent, defaults)


def _fields_win(body: Json, sent: Json, defaults: Json) -> Json:
    top_level = {
        "add_generation_prompt": body.get("add_generation_prompt", True),
        "continue_final_message": body.get("continue_final_message", False),
        "documents": body.get("documents"),
        "reasoning_effort": body.get("reasoning_effort"),
    }
    if top_level["reasoning_effort"] is not None and "enable_thinking" not in sent:
        top_level["enable_thinking"] = top_level["reasoning_effort"] != "none"
    options = dict(defaults)
    for layer in (sent, top_level):
        options.update((key, value) for key, value in layer.items() if value is not None and value != "auto")
    if options.get("add_generation_prompt") and options.get("continue_final_message"):
        raise RenderError('"continue_final_message" needs "add_generation_prompt": false')
    return options


def _kwargs_win(body: Json, sent: Json, defaults: Json) -> Json:
    effort, thinking = body.get("reasoning_effort"), None
    if isinstance(reasoning := body.get("reasoning"), dict):
        effort = reasoning.get("effort") or effort
        thinking = True if reasoning.get("enabled") else None
    if effort is not None:
        thinking = effort != "none"
    if isinstance(switch := body.get("thinking"), dict) and "type" in switch:
        thinking = switch["type"] != "disabled"
    implied = {} if thinking is None else {"thinking": thinking, "enable_thinking": thinking}
    if effort is not None:
        implied["reasoning_effort"] = effort
    return defaults | implied | sent | {"add_generation_prompt": True, "continue_final_message": False}
