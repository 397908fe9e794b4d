"""The client APIs, one file each. To add one, write its class and list it in `_GENERATING`."""

from engine_adapters.apis.base import Api
from engine_adapters.apis.chat import Chat
from engine_adapters.apis.completions import Completions
from engine_adapters.apis.fields import Body
from engine_adapters.apis.generate import Generate
from engine_adapters.apis.messages import Messages
from engine_adapters.apis.pass_through import PassThrough
from engine_adapters.apis.responses import Responses
from engine_adapters.profile import Route

__all__ = ["APIS", "API_BY_PATH", "CHAT", "COMPLETIONS", "PASS_THROUGH", "Api", "api_of_body", "api_under"]

COMPLETIONS = Completions()
CHAT = Chat()
PASS_THROUGH = PassThrough()

_GENERATING = (COMPLETIONS, CHAT, Responses(), Messages(), Generate())
"""A body that comes with no path belongs to the first that recognizes it."""

APIS: dict[Route, Api] = {api.route: api for api in (*_GENERATING, PASS_THROUGH)}
API_BY_PATH: dict[str, Api] = {api.path: api for api in _GENERATING}


def api_of_body(body: Body) -> Api | None:
    return next((api for api in _GENERATING if api.recognizes(body)), None)


def api_under(path: str) -> Api:
    """The API whose errors and events a path has: /v1/messages/count_tokens has those of /v1/messages."""
    return API_BY_PATH.get(path) or next((api for api in _GENERATING if path.startswith(api.path)), PASS_THROUGH)
