"""Which requests have output that can be continued as plain text."""

from coordinator.core.fleet import Instance
from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body

_OBSTACLES = {
    "structured output": (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("structural_tag", "json_schema", "regex", "ebnf", "output_format"),
    ),
    "log probabilities": ("top_logprobs", "return_logprob", "return_token_ids", "return_hidden_states"),
    "its prompt echoed": ("echo",),
    "a suffix": ("suffix",),
    "a logits processor": ("logits_processors", "custom_logit_processor"),
}


def obstacle(api: Api, body: Body, instance: Instance) -> str | None:
    """Why a request's output cannot be continued as plain text, if it cannot."""
    if not api.generates:
        return "it is not generated text"
    if api.has_several_choices(body):
        return "it has several choices or beams"
    body = api.sampling(body)
    if body.get("seed") is not None or body.get("sampling_seed") is not None:
        return "it has a seed"
    if any(body.get(key) is not None and body[key] is not False for key in ("logprobs", "prompt_logprobs")):
        return "it asks for log probabilities"
    if (body.get("tools") or body.get("functions")) and body.get("tool_choice") not in ("none", {"type": "none"}):
        return "it has tools"
    if _format_of(body) not in (None, "text"):
        return "it asks for structured output"
    if instance.output_parsers and api.is_chat:
        return "the engine parses reasoning out of its output"
    return next((f"it asks for {what}" for what, keys in _OBSTACLES.items() if any(map(body.get, keys))), None)


def _format_of(body: Body) -> object:
    holders = (body.get("text"), body.get("output_config"))
    formats = [body.get("response_format"), *(each.get("format") for each in holders if isinstance(each, dict))]
    return next((each.get("type") for each in formats if isinstance(each, dict)), None)
