"""Limits on the fields that are counted, searched or written anew, each in one step on the event loop."""

from typing import Any

import msgspec

from coordinator.routing.body import JsonBody
from coordinator.routing.dense_members import Unbuilt
from coordinator.routing.json_outline import too_large
from engine_adapters.apis import Api

MAX_SETTING_CHARS = 1 << 20
MAX_SETTING_VALUES = 1 << 14

_SETTINGS = (
    *("model", "cache_salt", "extra_key", "lora_path", "previous_response_id", "stream", "stream_options"),
    *("vllm_xargs", "sampling_params", "return_logprob", "logprob_start_len"),
)
_OTHER_BATCHES = ("input", "texts", "text")
_DIGITS_PER_BIT = 0.3


def check_fields(api: Api, body: JsonBody, max_prompts: int) -> None:
    """Raises RoutingError."""
    if body.is_whole and len(body.raw) <= MAX_SETTING_CHARS and body.values <= MAX_SETTING_VALUES:
        return
    fields = body.fields
    batches = (api.text_key, api.ids_key, "prompt_embeds") if api.generates else _OTHER_BATCHES
    for name in filter(None, (*batches, api.id_key, *_SETTINGS)):
        if isinstance(fields.get(name), Unbuilt):
            raise too_large(f'too many strings, lists and objects in "{name}" for its size')
    for name in (api.id_key, *_SETTINGS):
        value, max_values = fields.get(name), MAX_SETTING_VALUES
        if isinstance(value, list):
            if name == "sampling_params":
                continue  # Each prompt's own settings are passed on as they came.
            max_values = max(max_values, max_prompts)
        if not _fits(value, max_values):
            raise too_large(f'more than {max_values} values or {MAX_SETTING_CHARS} characters in "{name}"')


def _fits(setting: Any, max_values: int) -> bool:
    pending, chars = [setting], 0.0
    for value in pending:
        if isinstance(value, str | msgspec.Raw):
            chars += len(value)
        elif isinstance(value, int):
            chars += value.bit_length() * _DIGITS_PER_BIT
        elif isinstance(value, list | dict):
            if len(pending) - 1 + len(value) > max_values:
                return False
            pending += value if isinstance(value, list) else value.values()
            chars += 0 if isinstance(value, list) else sum(map(len, value))
    return chars <= MAX_SETTING_CHARS
