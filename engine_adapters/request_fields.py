"""Reads what routing needs from a request body. A value of the wrong type reads as absent: the engine refuses it."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from engine_adapters.profile import Route

_DEFAULT_OUTPUT_TOKENS: dict[Route, int] = {"completions": 16, "generate": 128}
_MAX_TOKENS_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
_LARGEST = 1 << 31
_LONGEST_NAME_CHARS = 2048


def text_field(body: Mapping[str, Any], key: str) -> str | None:
    value = body.get(key)
    # Lone surrogates are valid JSON, but cannot be sent on as UTF-8.
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) and value else None


def int_field(body: Mapping[str, Any], key: str) -> int | None:
    value = body.get(key)
    return max(-_LARGEST, min(value, _LARGEST)) if type(value) is int else None


def flattened(route: Route, body: dict[str, Any]) -> dict[str, Any]:
    """With the sampling settings at the top level, where all routes but /generate have them."""
    sampling = body.get("sampling_params") if route == "generate" else None
    return body | sampling if isinstance(sampling, dict) else body


def max_output_tokens(route: Route, body: dict[str, Any]) -> int | None:
    body = flattened(route, body)
    for key in _MAX_TOKENS_KEYS:
        if (tokens := int_field(body, key)) is not None:
            return max(tokens, 0)
    return _DEFAULT_OUTPUT_TOKENS.get(route) if body.keys().isdisjoint(_MAX_TOKENS_KEYS) else None


def batch_size(route: Route, body: Mapping[str, Any]) -> int | None:
    """How many prompts the body lists, or None for a single one."""
    if route == "completions":
        prompt = body.get("prompt")
    elif route == "generate":
        prompt = body.get("text") or body.get("input_ids")
    else:
        return None
    return len(prompt) if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else None


def has_several_choices(route: Route, body: dict[str, Any]) -> bool:
    each_prompts = body.get("sampling_params") if route == "generate" else None
    settings = each_prompts if isinstance(each_prompts, list) else [flattened(route, body)]
    return (batch_size(route, body) or 1) > 1 or any(
        isinstance(one, dict) and one.get(key) not in (None, 1) for one in settings for key in ("n", "best_of")
    )


def unique_ids(route: Route, body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields in which a client names its request to the engine, each with a new random ending.

    SGLang refuses an id that is in flight, and when a client leaves it aborts every request whose id starts with that
    client's. The client's part stays in front, so that it still finds the request in the engine's log.
    """
    key = "request_id" if route == "responses" else "rid"
    given = body.get(key)
    if isinstance(given, list):
        return {key: [_unique(one) if isinstance(one, str) else one for one in given]}
    return {key: _unique(given)} if isinstance(given, str) else {}


def _unique(name: str) -> str:
    return f"{name}-{secrets.token_hex(8)}"


def named_adapter(body: Mapping[str, Any]) -> str | None:
    """SGLang's way to choose an adapter without naming it in "model"."""
    return _bounded(text_field(body, "lora_path"))


def cache_namespace(body: Mapping[str, Any], salt: str | None) -> str | None:
    """SGLang's extra_key splits the cache like a salt, so such a prompt must not match the plain ones."""
    extra_key = text_field(body, "extra_key")
    return _bounded(salt if extra_key is None else f"{salt or ''}\0{extra_key}")


def _bounded(name: str | None) -> str | None:
    """The conductor keeps these names in its tables, so a huge one goes there as a digest, and never hits."""
    return name if name is None or len(name) <= _LONGEST_NAME_CHARS else hashlib.sha256(name.encode()).hexdigest()
