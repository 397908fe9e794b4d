"""Which requests have output that can be continued."""

from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body

_GRAMMARS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("structural_tag", "json_schema", "regex", "ebnf"),
)
_OBSTACLES = {
    "log probabilities": ("top_logprobs", "return_logprob"),
    "token ids": ("return_token_ids", "return_output_ids_in_sglext"),
    "hidden states": ("return_hidden_states",),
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
    if isinstance(included := body.get("include"), list) and "message.output_text.logprobs" in included:
        return "it asks for log probabilities"
    if isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
        return "it allows only some of its tools"
    if not api.is_chat and follows_grammar(body):
        return "it asks for structured output"
    return next((f"it asks for {what}" for what, keys in _OBSTACLES.items() if any(map(body.get, keys))), None)


def offers_tools(body: Body) -> bool:
    """A turn can bring tools too, as a developer's message or Codex's `additional_tools` item does."""
    if body.get("tool_choice") in ("none", {"type": "none"}):
        return False
    if body.get("tools"):
        return True
    turns = body.get("messages") or body.get("input")
    return isinstance(turns, list) and any(isinstance(turn, dict) and turn.get("tools") for turn in turns)


def forces_call(body: Body) -> bool:
    match body.get("tool_choice"):
        case "required" | {"type": "any"} | {"name": _} | {"function": _}:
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
