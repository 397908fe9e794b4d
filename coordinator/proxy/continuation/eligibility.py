"""Which requests have output that can be continued."""

from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body

_GRAMMARS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("structural_tag", "json_schema", "regex", "ebnf"),
)
_OBSTACLES = {
    "log probabilities": ("top_logprobs", "return_logprob", "return_token_ids", "return_hidden_states"),
    "its prompt echoed": ("echo",),
    "a suffix": ("suffix",),
    "a logits processor": ("logits_processors", "custom_logit_processor"),
}


def obstacle(api: Api, body: Body) -> str | None:
    """Why a request's output cannot be continued wherever it breaks, if it cannot."""
    if not api.generates:
        return "it is not generated text"
    if api.has_several_choices(body):
        return "it has several choices or beams"
    body = api.sampling(body)
    if any(body.get(key) is not None and body[key] is not False for key in ("logprobs", "prompt_logprobs")):
        return "it asks for log probabilities"
    if not api.is_chat and follows_grammar(body):
        return "it asks for structured output"
    return next((f"it asks for {what}" for what, keys in _OBSTACLES.items() if any(map(body.get, keys))), None)


def offers_tools(body: Body) -> bool:
    return bool(body.get("tools")) and body.get("tool_choice") not in ("none", {"type": "none"})


def forces_call(body: Body) -> bool:
    match body.get("tool_choice"):
        case "required" | {"type": "any"} | {"mode": "required"} | {"name": _} | {"function": _}:
            return True
    return False


def follows_grammar(body: Body) -> bool:
    """Whether the engine holds the text to a grammar, whose state no request can give to another engine."""
    return output_format(body) is not None or forces_call(body) or any(map(body.get, _GRAMMARS))


def output_format(body: Body) -> Body | None:
    """The format that the text must have, from wherever its API keeps that."""
    holders = (body.get("text"), body.get("output_config"))
    formats = [body.get("response_format"), body.get("output_format")]
    formats += [each.get("format") for each in holders if isinstance(each, dict)]
    return next((each for each in formats if isinstance(each, dict) and each.get("type") not in (None, "text")), None)
