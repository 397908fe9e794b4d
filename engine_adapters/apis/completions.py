"""POST /v1/completions."""

from engine_adapters.apis.fields import Body, batch_length
from engine_adapters.apis.finish_reasons import FinishReasonApi


class Completions(FinishReasonApi):
    """OpenAI's completions: a prompt of text or ids, or a batch of them."""

    route = "completions"
    path = "/v1/completions"
    text_key = ids_key = "prompt"
    default_output_tokens = 16
    output_event_marker = b'"text":'
    streams_usage_on_request = True

    def batch_size(self, body: Body) -> int | None:
        size = batch_length(body.get("prompt"))
        if not (embeddings := body.get("prompt_embeds")):
            return size
        # vLLM runs each of them as a further prompt.
        return (size or bool(body.get("prompt"))) + (len(embeddings) if isinstance(embeddings, list) else 1)

    def scores_prompt(self, body: Body) -> bool:
        echoes_them = bool(body.get("echo")) and body.get("logprobs") is not None
        return echoes_them or body.get("prompt_logprobs") is not None
