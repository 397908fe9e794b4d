"""The routes."""

import asyncio
import hmac
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version

from msgspec.structs import replace
from prometheus_client import generate_latest

from engine_adapters.chat.errors import RenderError
from engine_adapters.npu_worker.api.callback import Callback, Network
from engine_adapters.npu_worker.api.exchange import ClientGone, Exchange, Json, Message, Receive, Send
from engine_adapters.npu_worker.api.generation import Generation
from engine_adapters.npu_worker.api.metrics import WorkerCollector
from engine_adapters.npu_worker.api.options import read_options, refuse_unsupported
from engine_adapters.npu_worker.api.replies import ChatReply, Choice, CompletionReply, GenerateReply, Reply
from engine_adapters.npu_worker.dispatcher import Dispatcher
from engine_adapters.npu_worker.publisher import HIGH_WATER_BATCHES, EventPublisher
from engine_adapters.npu_worker.request import EngineUnavailable, InvalidRequest, Request, UnknownModel, WorkerError
from engine_adapters.profile import RANK_HEADER, Route

_INLINE_BODY_BYTES = 32 << 10
_MAX_CHOICES = 4096

log = logging.getLogger(__name__)


class Unauthorized(WorkerError):
    """The request lacks the worker's API key."""

    status = 401


@dataclass(frozen=True)
class ApiSettings:
    """The flags that concern the HTTP API."""

    model_names: list[str]
    api_key: str | None = None
    callback_networks: list[Network] = field(default_factory=list)


class WorkerApp:
    """The ASGI app that serves the worker's routes."""

    def __init__(self, dispatcher: Dispatcher, publishers: list[EventPublisher], settings: ApiSettings) -> None:
        self._dispatcher = dispatcher
        self._publishers = publishers
        self._settings = settings
        self._started = time.time()
        self._collector = WorkerCollector(dispatcher, settings.model_names[0])
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/v1/completions": ("POST", partial(self._generate, "completions", CompletionReply)),
            "/v1/chat/completions": ("POST", partial(self._generate, "chat", ChatReply)),
            "/generate": ("POST", partial(self._generate, "generate", GenerateReply)),
            "/tokenize": ("POST", self._tokenize),
            "/reset_prefix_cache": ("POST", self._reset_prefix_cache),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._metrics),
            "/v1/models": ("GET", self._models),
            "/version": ("GET", self._version),
            "/kv_event_sources": ("GET", self._event_sources),
            "/worker_info": ("GET", self._worker_info),
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._handle(Exchange(scope, receive, send))

    async def _handle(self, exchange: Exchange) -> None:
        scope = exchange.scope
        if scope["path"] not in self._routes:
            return await exchange.reply_error(404, "no such route")
        method, handler = self._routes[scope["path"]]
        if scope["method"] != method:
            return await exchange.reply_error(405, f"this route takes {method}")
        try:
            if method == "POST" or scope["path"] == "/v1/models":
                self._authorize(exchange)
            await handler(exchange)
        except ClientGone:
            pass
        except RenderError as error:
            await exchange.reply_error(400, str(error))
        except WorkerError as error:
            await exchange.reply_error(error.status, str(error))
        except Exception:
            log.exception("%s failed", scope["path"])
            await exchange.reply_error(500, "internal error; see the worker's log")

    def _authorize(self, exchange: Exchange) -> None:
        if key := self._settings.api_key:
            scheme, _, given = (exchange.header(b"authorization") or "").encode("latin-1").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), os.fsencode(key)):
                raise Unauthorized("a valid API key is required")

    async def _generate(self, route: Route, shape: type[Reply], exchange: Exchange) -> None:
        dispatcher = self._dispatcher
        body = await exchange.read_json()
        options, sampling = read_options(route, body)
        model = self._model_name(options.model)
        if dispatcher.settings.backend != "timed":
            refuse_unsupported(body)
        params = options.kv_transfer_params or {}
        if route == "chat" and isinstance(params.get("prompt_token_ids"), list):
            prompts = [params["prompt_token_ids"]]
        else:
            prompts = await self._encode(route, body, exchange)
        count = len(prompts) * options.n
        if not 0 < count <= _MAX_CHOICES:
            raise InvalidRequest(f"a request takes from 1 to {_MAX_CHOICES} prompts, counting each of `n`")
        # One set of parameters describes one sequence, so the decode worker computes a batch by itself.
        params = {key: value for key, value in params.items() if count == 1 and isinstance(value, str | int)}

        own_id = secrets.token_hex(8)
        rank = _pinned_rank(exchange)
        choices = [Choice(index, prompts[index // options.n]) for index in range(count)]
        requests = []
        for choice in choices:
            copy = choice.index % options.n
            own = replace(sampling, seed=sampling.seed + copy) if copy and sampling.seed is not None else sampling
            requests.append(Request(f"{own_id}-{choice.index}", choice.prompt, own, rank, options.cache_salt, params))
        batch = count > 1 or (route == "generate" and _is_batch(body))
        reply_id = exchange.header(b"x-request-id") or own_id
        reply = shape(reply_id, model, options, choices, dispatcher, batch)
        ask_for_prefill = None
        if params.get("do_remote_prefill") and params.get("metaserver") is not None:
            sender, *_ = exchange.scope.get("client") or (None,)
            trusted = self._settings.callback_networks
            callback = await Callback.checked(params["metaserver"], sender, trusted, reply.callback_id)
            ask_for_prefill = partial(self._ask_for_prefill, callback, requests[0].id)
        await Generation(dispatcher, exchange, ask_for_prefill).run(requests, choices, reply, options.stream)

    async def _ask_for_prefill(self, callback: Callback, request_id: str, params: Json) -> None:
        if not await callback.post(params):
            self._dispatcher.compute_locally(request_id)

    async def _encode(self, route: Route, body: Json, exchange: Exchange) -> list[list[int]]:
        encode = self._dispatcher.renderer.encode
        if exchange.body_bytes <= _INLINE_BODY_BYTES:
            return encode(route, body)
        return await asyncio.to_thread(encode, route, body)

    def _model_name(self, asked: object) -> str:
        names = self._settings.model_names
        if asked and asked not in names:
            raise UnknownModel(f"The model `{str(asked)[:200]}` does not exist. Valid aliases: {', '.join(names)}.")
        return str(asked or names[0])

    async def _tokenize(self, exchange: Exchange) -> None:
        body = await exchange.read_json()
        self._model_name(body.get("model"))
        prompts = await self._encode("chat" if "messages" in body else "completions", body, exchange)
        if len(prompts) != 1:
            raise InvalidRequest("/tokenize takes one prompt")
        limit = self._dispatcher.info.max_model_len
        await exchange.reply_json({"count": len(prompts[0]), "max_model_len": limit, "tokens": prompts[0]})

    async def _reset_prefix_cache(self, exchange: Exchange) -> None:
        await exchange.reply_json({"success": await self._dispatcher.clear_caches()})

    async def _health(self, exchange: Exchange) -> None:
        if self._dispatcher.unavailable is not None:
            raise EngineUnavailable(self._dispatcher.unavailable)
        await exchange.reply(b"", b"text/plain")

    async def _metrics(self, exchange: Exchange) -> None:
        await exchange.reply(generate_latest(self._collector), b"text/plain; version=0.0.4; charset=utf-8")

    async def _models(self, exchange: Exchange) -> None:
        card = {
            "object": "model",
            "created": int(self._started),
            "owned_by": "npu_worker",
            "root": self._dispatcher.settings.model,
            "parent": None,
            "max_model_len": self._dispatcher.info.max_model_len,
        }
        cards = [{"id": name} | card for name in self._settings.model_names]
        await exchange.reply_json({"object": "list", "data": cards})

    async def _version(self, exchange: Exchange) -> None:
        await exchange.reply_json({"version": version("kv-coordinator")})

    async def _event_sources(self, exchange: Exchange) -> None:
        sources = {
            str(rank): {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": publisher.endpoint,
                "replay_endpoint": publisher.replay_endpoint,
                "bind": True,
                "buffer_steps": publisher.replay_batches,
                "hwm": HIGH_WATER_BATCHES,
                "topic": "",
            }
            for rank, publisher in enumerate(self._publishers)
        }
        await exchange.reply_json(sources)

    async def _worker_info(self, exchange: Exchange) -> None:
        settings = self._dispatcher.settings
        info = {
            "role": settings.role,
            "handoff": "nixl" if settings.handoff == "pull" else "ascend_layerwise",
            "group": self._dispatcher.info.group(settings.model),
            "tokenizer": settings.tokenizer or settings.model,
            "started": self._started,
            "max_running": None if settings.backend == "mindie" else settings.max_num_seqs,
        }
        await exchange.reply_json(info)


def _pinned_rank(exchange: Exchange) -> int | None:
    try:
        return int(exchange.header(RANK_HEADER.encode()) or "")
    except ValueError:
        return None


def _is_batch(body: Json) -> bool:
    ids = body.get("input_ids")
    return isinstance(body.get("text"), list) or (isinstance(ids, list) and bool(ids) and isinstance(ids[0], list))
