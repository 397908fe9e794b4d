"""Reads a request body's options. Keys that we do not know are ignored, and null means the default."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from engine_adapters.npu_worker.api.exchange import Json
from engine_adapters.npu_worker.request import InvalidRequest, Sampling
from engine_adapters.profile import Route

T = TypeVar("T")

_DEFAULT_COMPLETION_TOKENS = 16
_DEFAULT_GENERATE_TOKENS = 128
_UNSUPPORTED = (
    *("echo", "suffix", "use_beam_search", "structured_outputs", "prompt_embeds", "bad_words", "allowed_token_ids"),
    *("input_embeds", "lora_path", "extra_key"),
)
_UNSUPPORTED_IN_GENERATE = ("json_schema", "regex", "ebnf", "structural_tag")


class StreamOptions(Struct, frozen=True):
    """The `stream_options` of a request."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Struct, frozen=True):
    """A request's options, apart from those for sampling."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] | None = None


def read_options(route: Route, body: Json) -> tuple[Options, Sampling]:
    fields = _given(body)
    if route == "generate":
        nested = _given(_convert(fields.get("sampling_params", {}), Json))
        fields = fields | nested
        fields["max_tokens"] = nested.get("max_new_tokens", _DEFAULT_GENERATE_TOKENS)
        fields["min_tokens"] = nested.get("min_new_tokens", 0)
        fields["seed"] = nested.get("sampling_seed", nested.get("seed"))
        fields["include_stop_str_in_output"] = nested.get("no_stop_trim", False)
        fields["logprobs"] = fields.get("top_logprobs_num", 0) if fields.get("return_logprob") else None
    elif route == "chat":
        fields["max_tokens"] = fields.get("max_completion_tokens", fields.get("max_tokens"))
        fields["logprobs"] = fields.get("top_logprobs", 0) if fields.get("logprobs") else None
    else:
        fields.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    return _convert(fields, Options), _convert(fields, Sampling)


def refuse_unsupported(body: Json) -> None:
    """Ignoring one of these would give a wrong answer that looks like a right one."""
    asked = [key for key in _UNSUPPORTED if body.get(key)]
    if isinstance(nested := body.get("sampling_params"), dict):
        asked += [key for key in _UNSUPPORTED_IN_GENERATE if nested.get(key)]
    if body.get("prompt_logprobs") is not None:  # Even 0 asks for the prompt's own tokens.
        asked.append("prompt_logprobs")
    if body.get("response_format") not in (None, {"type": "text"}):
        asked.append("response_format")
    if body.get("tool_choice") not in (None, "none", "auto"):
        asked.append("a forced tool_choice")
    if asked:
        raise InvalidRequest(f"this engine does not support {asked[0]}")


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _convert(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
