"""POST /generate."""

from engine_adapters.apis.base import asks_for_several
from engine_adapters.apis.fields import REMOVE, Body, Edits, batch_length
from engine_adapters.apis.finish_reasons import FinishReasonApi

_OTHER_INPUTS = ("input_embeds", "positional_embed_overrides", "session_params")
"""With any of these, the engine computes something other than the ids that the body gives."""


class Generate(FinishReasonApi):
    """SGLang's own API, which keeps its sampling settings in `sampling_params`."""

    route = "generate"
    path = "/generate"
    text_key = "text"
    ids_key = "input_ids"
    media_keys = ("image_data", "video_data", "audio_data")
    default_output_tokens = 128
    output_event_marker = b'"meta_info":'
    counts_each_sequence = True

    def sampling(self, body: Body) -> Body:
        if not isinstance(settings := body.get("sampling_params"), dict):
            return body
        return {**body, **settings, "min_tokens": settings.get("min_new_tokens"), "seed": settings.get("sampling_seed")}

    def batch_size(self, body: Body) -> int | None:
        return batch_length(body.get("text") or body.get("input_ids"))

    def samples_several(self, body: Body) -> bool:
        each_prompts = _each(body.get("sampling_params"))
        return any(isinstance(settings, dict) and asks_for_several(settings) for settings in each_prompts)

    def scores_prompt(self, body: Body) -> bool:
        return _first_scored(body) is not None

    def cache_limit(self, body: Body) -> int | None:
        return 0 if any(map(body.get, _OTHER_INPUTS)) else _first_scored(body)

    def prefill_edits(self, body: Body, must_end_by_length: bool) -> Edits:
        given = body.get("sampling_params")
        settings = (given if isinstance(given, dict) else {}) | {"max_new_tokens": 1}
        if settings.get("min_new_tokens"):
            settings["min_new_tokens"] = 1
        return {"stream": False, "stream_options": REMOVE, "sampling_params": settings}


def _first_scored(body: Body) -> int | None:
    if not any(_each(body.get("return_logprob"))):
        return None
    starts = _each(body.get("logprob_start_len"))
    return min((start for start in starts if type(start) is int and start >= 0), default=None)


def _each(value: object) -> list[object]:
    """A batch may give a field once, or once for each prompt."""
    return value if isinstance(value, list) else [value]
