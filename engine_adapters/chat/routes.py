"""Takes the prompt out of a body, from where the body's API keeps it."""

from typing import Any

from engine_adapters.apis import APIS
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import TemplateTraits
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import Route

CHAT_ROUTES: frozenset[Route] = frozenset(route for route, api in APIS.items() if api.is_chat)


def as_chat(route: Route, body: Json, dialect: Dialect, traits: TemplateTraits) -> Json:
    return APIS[route].as_chat(body, dialect, traits)


def id_prompts(route: Route, body: Json, dialect: Dialect | None) -> list[list[Any]] | None:
    """The batch of a body that carries ids, not yet checked. With no dialect, any engine's field counts."""
    api = APIS[route]
    # vLLM takes a chat's ids only in `kv_transfer_params`, which never reaches it from a client.
    if api.ids_key is None or (api.is_chat and dialect is not None and not dialect.reads_chat_ids):
        return None
    given = body.get(api.ids_key)
    if not isinstance(given, list) or not given or isinstance(given[0], str):
        return None
    return given if isinstance(given[0], list) and all(isinstance(ids, list) for ids in given) else [given]


def text_prompts(route: Route, body: Json) -> list[str]:
    if (key := APIS[route].text_key) is None:
        raise RenderError("this route has no prompt")
    given = body.get(key)
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given or not all(isinstance(text, str) for text in given):
        raise RenderError(f'"{key}" must be a string, token ids, or a list of either')
    return given


def truncation(body: Json, dialect: Dialect | None) -> slice | None:
    """The ids that vLLM keeps. A limit of -1 means the model's own, which a prompt that fits does not reach."""
    limit = body.get("truncate_prompt_tokens")
    if type(limit) is not int or limit < 1 or (dialect is not None and not dialect.reads_token_options):
        return None
    return slice(limit) if body.get("truncation_side") == "right" else slice(-limit, None)
