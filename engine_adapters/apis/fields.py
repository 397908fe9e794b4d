"""Reads single fields of a request's body. A value of the wrong type reads as absent: the engine refuses it."""

import hashlib
from collections.abc import Mapping
from typing import Any, Final

import msgspec

Body = Mapping[str, Any]

Edits = dict[str, Any]
"""Top-level body keys to set. The value REMOVE deletes a key."""

REMOVE: Final = msgspec.UNSET

_LARGEST = 1 << 31
_LONGEST_NAME_CHARS = 2048
_PROMPT_TYPES = (str, list, msgspec.Raw)
"""A text that is too long to read stays `msgspec.Raw`."""
_TRUE_WORDS = frozenset({"1", "on", "t", "true", "y", "yes"})


def text_field(body: Body, key: str) -> str | None:
    value = body.get(key)
    # Lone surrogates are valid JSON, but cannot be sent on as UTF-8.
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) and value else None


def int_field(body: Body, key: str) -> int | None:
    value = body.get(key)
    return max(-_LARGEST, min(value, _LARGEST)) if type(value) is int else None


def is_true(flag: object) -> bool:
    """As the engines read a flag, in JSON or in a form: the text "false" is false."""
    return flag.lower() in _TRUE_WORDS if isinstance(flag, str) else bool(flag)


def batch_length(prompt: object) -> int | None:
    """How many prompts a field lists; None if it is one text or one list of ids."""
    return len(prompt) if isinstance(prompt, list) and prompt and isinstance(prompt[0], _PROMPT_TYPES) else None


def named_adapter(body: Body) -> str | None:
    """SGLang's way to choose an adapter without naming it in "model"."""
    return _bounded(text_field(body, "lora_path"))


def cache_namespace(body: Body, salt: str | None) -> str | None:
    """SGLang's extra_key splits the cache like a salt, so such a prompt must not match the plain ones."""
    extra_key = text_field(body, "extra_key")
    return _bounded(salt if extra_key is None else f"{salt or ''}\0{extra_key}")


def _bounded(name: str | None) -> str | None:
    """The conductor keeps these names in its tables, so a huge one goes there as a digest, and never hits."""
    return name if name is None or len(name) <= _LONGEST_NAME_CHARS else hashlib.sha256(name.encode()).hexdigest()
