"""POST /v1/chat/completions."""

from engine_adapters.apis.fields import Body
from engine_adapters.apis.finish_reasons import FinishReasonApi


class Chat(FinishReasonApi):
    """OpenAI's chat completions."""

    route = "chat"
    path = "/v1/chat/completions"
    is_chat = True
    ids_key = "input_ids"
    call_hint = b'"function":'
    empty_first_events = 1
    streams_usage_on_request = True

    def recognizes(self, body: Body) -> bool:
        return "messages" in body and "system" not in body

    def scores_prompt(self, body: Body) -> bool:
        return body.get("prompt_logprobs") is not None

    def cache_limit(self, body: Body) -> int | None:
        # With `echo`, vLLM scores the prompt by `top_logprobs`, whose default is 0 and not null.
        return 0 if body.get("echo") and body.get("top_logprobs", 0) is not None else super().cache_limit(body)

    def begins_call(self, event: Body) -> bool:
        match event:
            case {"choices": [{"delta": {"tool_calls": [_, *_]}}]}:
                return True
        return False
