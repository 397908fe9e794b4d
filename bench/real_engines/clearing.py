"""The admin port must empty a real engine's cache, or say why the engine would not."""

from bench.real_engines.cache import PROMPT_TOKENS, ask_as_predicted, require_full_hit
from bench.real_engines.client import new_text, request_body
from bench.real_engines.engines import COMPLETIONS, HTTP, RealVllm
from bench.real_engines.fleet import Serving, Setup, require, serve
from bench.real_engines.install import MODEL


def check_clear(setup: Setup) -> str:
    """After one call, a cached prompt is predicted cold and is cold, and is then cached again."""
    if setup.family.engine_class is not RealVllm:
        return _clear(setup.serving)
    refusal = HTTP.post(f"{setup.serving.admin_url}/models/{MODEL}/clear-cache")
    require(refusal.status_code == 409 and "VLLM_SERVER_DEV_MODE" in refusal.text, f"no advice: {refusal.text}")
    with RealVllm(dev_mode=True) as engine, serve(engine) as serving:
        return f"refused without its development routes; with them, {_clear(serving)}"


def _clear(serving: Serving) -> str:
    body = request_body(COMPLETIONS, new_text(PROMPT_TOKENS))
    ask_as_predicted(serving, COMPLETIONS, body)
    require_full_hit(before := ask_as_predicted(serving, COMPLETIONS, body))
    reply = HTTP.post(f"{serving.admin_url}/models/{MODEL}/clear-cache")
    require(reply.status_code == 200, f"it was not cleared: {reply.text}")
    after = ask_as_predicted(serving, COMPLETIONS, body)
    require(after.predicted_tokens == 0, f"the prompt is still cached: {after}")
    require_full_hit(ask_as_predicted(serving, COMPLETIONS, body))
    return f"{before.predicted_tokens} cached tokens before the call, none after it"
