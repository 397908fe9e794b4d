"""Gives a request its block hashes: with the model's own tokenizer, else with the engine's, else not at all."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec.structs import replace

from coordinator.config.schema import ModelConfig
from coordinator.core.blocks import HASH_BYTES
from coordinator.core.errors import RoutingError
from coordinator.core.fleet import Instance
from coordinator.core.placement import PromptKeys
from coordinator.core.records import Fallback
from coordinator.ipc.front_end import Tokenize, Tokenized
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.engine_calls import EngineCalls
from coordinator.routing.json_strings import MAX_TEXT_BYTES
from coordinator.routing.prompt_size import estimate_tokens
from coordinator.routing.request import EngineBody, RouteRequest
from coordinator.tokenizer.model import ModelTokenizer
from coordinator.tokenizer.prompt import Prompt, TokenizeError, given_ids
from engine_adapters.chat.probes import tokenize_body

log = logging.getLogger(__name__)

RELOAD_SECONDS = 30.0
ENGINE_TOKENIZE_SECONDS = 3.0
MAX_TOKENIZED_BYTES = MAX_TEXT_BYTES
"""Rendering copies a prompt several times, each in one step that holds the GIL."""
MAX_ENGINE_TOKENIZED_BYTES = 4 << 20
"""The call is written, and its answer read, in one step."""
MAX_TOKENIZED_PROMPTS = 256
"""Of a larger batch only the longest prompt, which decides the placement, is tokenized."""
_RENDERED_VALUE_BYTES = 32
"""A chat template spends as long on one value of the body as the tokenizer does on this much text."""
_INLINE_IDS_BYTES = 512 << 10


class Untokenized(Exception):
    """Why a prompt's token ids are not known."""

    def __init__(self, reason: Fallback, detail: str) -> None:
        super().__init__(detail)
        self.reason: Fallback = reason


class _TokenizeReply(msgspec.Struct):
    tokens: list[int]


class LoadedTokenizer:
    """A model's tokenizer, which is loaded in the background and tried again until it loads."""

    def __init__(self, settings: ModelConfig) -> None:
        self.settings = settings
        self.tokenizer: ModelTokenizer | None = None
        self.error: str | None = None
        self.tried = asyncio.Event()
        self.task = asyncio.create_task(self._load())
        self.task.add_done_callback(lambda _: self.tried.set())

    async def _load(self) -> None:
        while self.tokenizer is None:
            # Not in an executor, whose threads would hold up the process's exit while a download hangs.
            loading: Future[ModelTokenizer] = Future()
            loading.set_running_or_notify_cancel()
            threading.Thread(target=self._load_blocking, args=(loading,), daemon=True).start()
            try:
                self.tokenizer = await asyncio.wrap_future(loading)
            except Exception as error:
                if str(error) != self.error:
                    log.warning("model %s: cannot load its tokenizer: %s", self.settings.name, error)
                self.error = str(error)
                self.tried.set()
                await asyncio.sleep(RELOAD_SECONDS)

    def _load_blocking(self, loading: Future[ModelTokenizer]) -> None:
        try:
            loading.set_result(ModelTokenizer.load(self.settings))
        except Exception as error:
            loading.set_exception(error)


class Prompts:
    """Turns requests into token ids, with one tokenizer for each model."""

    def __init__(self, engines: EngineCalls) -> None:
        self._engines = engines
        self._catalog = Catalog()
        self._loaded: dict[str, LoadedTokenizer] = {}
        self._faults: set[str] = set()

    def configure(self, models: Iterable[ModelConfig], catalog: Catalog) -> None:
        self._catalog = catalog
        old, self._loaded = self._loaded, {}
        for model in models:
            if model.name and model.tokenizer:
                settings = replace(model, instances=(), aliases=())
                unchanged = model.name in old and old[model.name].settings == settings
                self._loaded[model.name] = old.pop(model.name) if unchanged else LoadedTokenizer(settings)
        for loaded in old.values():
            loaded.task.cancel()

    async def close(self) -> None:
        tasks = [loaded.task for loaded in self._loaded.values()]
        self.configure((), self._catalog)
        await asyncio.gather(*tasks, return_exceptions=True)

    def tokenizer(self, model: str) -> ModelTokenizer:
        """Raises Untokenized."""
        loaded = self._loaded.get(model)
        if loaded is None:
            raise Untokenized("no_tokenizer", "the model has no tokenizer; give one with --tokenizer")
        if loaded.tokenizer is None:
            raise Untokenized("no_tokenizer", loaded.error or "the tokenizer is still loading")
        return loaded.tokenizer

    async def wait_for_tokenizer(self, model: str) -> None:
        if (loaded := self._loaded.get(model)) is not None:
            await loaded.tried.wait()

    async def sample(self, call: Tokenize, max_json_depth: int) -> Tokenized:
        """Our own ids for a test prompt, to be compared with an engine's."""
        await self.wait_for_tokenizer(call.model)
        try:
            tokenizer = self.tokenizer(call.model)
            body = JsonBody.parse(call.body, max_json_depth)
            prompts = await tokenizer.encode_async(
                call.route, body.fields, call.dialect, len(body.raw), (), remember=False
            )
        except (Untokenized, TokenizeError, RoutingError) as error:
            return Tokenized(call.id, None, str(error))
        return Tokenized(call.id, prompts[0].token_ids(), hybrid=tokenizer.hybrid)

    def forgo(self, request: RouteRequest, why: str) -> Untokenized:
        """In place of `tokenize`."""
        request.prompts, request.prompt_tokens = {}, estimate_tokens(request.api, request.body.fields)
        return Untokenized("tokenize_failed", why)

    async def tokenize(
        self, request: RouteRequest, layouts: Iterable[tuple[str, int]], remember: bool = True
    ) -> Untokenized | None:
        """Sets the request's prompts and keys for each (dialect, block size). Returns why a dialect is missing."""
        block_sizes: dict[str, list[int]] = {}
        for dialect, block_size in layouts:
            block_sizes.setdefault(dialect, []).append(block_size)
        prompts: dict[str, Prompt] = {}
        request.prompts, problem = prompts, None
        fields, others_tokens = _tokenized_part(request)
        for dialect, sizes in block_sizes.items():
            instance = self._catalog.serving_by_dialect.get((request.model, dialect))
            if instance is None and len(block_sizes) == 1:
                instance = self._speaker_of_only_dialect(request.model)
            if instance is None:
                continue
            try:
                batch = await self._encode(request, fields, instance, sizes, remember)
            except Untokenized as error:
                # The error itself leads back to this frame, a cycle that would keep the body until a collection.
                problem = Untokenized(error.reason, str(error))
                continue
            prompts[instance.dialect] = prompt = max(batch, key=lambda each: each.tokens)
            request.prompt_tokens = sum(each.tokens for each in batch) + others_tokens
            limit = request.api.cache_limit(request.body.fields)
            request.keys += tuple(_keys(dialect, size, prompt, limit) for size in sizes)
        if not prompts:
            request.prompt_tokens = estimate_tokens(request.api, request.body.fields)
        return problem

    def _speaker_of_only_dialect(self, model: str) -> Instance | None:
        """In a rolling upgrade, the conductor may know this dialect by the name that another release gives it."""
        dialects = {dialect for dialect, _ in self._catalog.layouts.get(model, ())}
        return self._catalog.serving_by_dialect[model, dialects.pop()] if len(dialects) == 1 else None

    async def _encode(
        self, request: RouteRequest, fields: dict[str, Any], instance: Instance, sizes: list[int], remember: bool
    ) -> list[Prompt]:
        size_bytes = len(request.body.raw)
        if size_bytes > MAX_TOKENIZED_BYTES:
            raise Untokenized("tokenize_failed", f"a body over {MAX_TOKENIZED_BYTES} bytes is not tokenized")
        if request.api.is_chat:
            size_bytes = max(size_bytes, request.body.values * _RENDERED_VALUE_BYTES)
        loaded = self._loaded.get(request.model)
        try:
            if instance.token_source == "local" and loaded is not None and loaded.tokenizer is not None:
                batch = await loaded.tokenizer.encode_async(
                    request.route, fields, instance.dialect, size_bytes, sizes, remember=remember
                )
            elif (given := await _given_prompts(request, fields, sizes)) is not None:
                batch = given
            elif instance.token_source == "none":
                raise Untokenized("no_tokenizer", f"neither our tokenizer nor that of {instance.id} can be used")
            elif size_bytes > MAX_ENGINE_TOKENIZED_BYTES:
                raise Untokenized("engine_tokenize_failed", "the body is too large to send to the engine's /tokenize")
            else:
                batch = [await self._ask_engine(request, instance)]
        except TokenizeError as error:
            # The frame that waited for the thread holds this error, and the body.
            traceback.clear_frames(error.__traceback__)
            raise Untokenized("tokenize_failed", str(error)) from None
        except Untokenized:
            raise
        except Exception as error:
            raise Untokenized("tokenize_failed", self._report_fault(error)) from None
        if not batch:
            raise Untokenized("tokenize_failed", "the request has no prompt")
        return batch

    def _report_fault(self, error: Exception) -> str:
        """Once for each place in the code, and without the exception's text, which can quote the prompt."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        fault = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        if fault not in self._faults:
            self._faults.add(fault)
            log.error("the tokenizer failed with %s; such requests are routed by content", fault)
        return f"the tokenizer failed with {type(error).__name__}"

    async def _ask_engine(self, request: RouteRequest, instance: Instance) -> Prompt:
        fields = tokenize_body(request.route, request.body.fields | request.edits_for(instance), instance.dialect)
        if fields is None:
            raise Untokenized("engine_tokenize_failed", "the engine's /tokenize cannot take this request")
        rank = (instance.id, instance.ranks[0].dp_rank)
        body = EngineBody(JsonBody.of(fields).raw, None)
        try:
            async with asyncio.timeout(ENGINE_TOKENIZE_SECONDS):
                reply = await self._engines.post(rank, "/tokenize", body, request.credentials)
            return Prompt.from_ids(msgspec.json.decode(reply, type=_TokenizeReply).tokens)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            raise Untokenized("engine_tokenize_failed", f"/tokenize on {instance.id} gave no ids") from None


def _keys(dialect: str, block_size: int, prompt: Prompt, cache_limit: int | None) -> PromptKeys:
    """Blocks that the engine will not look for are left out, or its report of a miss would erase them in the index."""
    hashes = prompt.hashes(block_size)
    if cache_limit is not None:
        return PromptKeys(dialect, block_size, prompt.tokens, hashes[: cache_limit // block_size * HASH_BYTES])
    return PromptKeys(dialect, block_size, prompt.tokens, hashes, prompt.tail_checksum(block_size))


def _tokenized_part(request: RouteRequest) -> tuple[dict[str, Any], int]:
    """The fields to tokenize, and an estimate of the tokens that they leave out."""
    api, fields = request.api, request.body.fields
    if (size := api.batch_size(fields) or 0) > MAX_TOKENIZED_PROMPTS:
        for key in filter(None, (api.text_key, api.ids_key)):
            batch = fields.get(key)
            if isinstance(batch, list) and len(batch) == size:
                longest = fields | {key: [max(batch, key=lambda each: len(each) if type(each) in (str, list) else 0)]}
                return longest, max(estimate_tokens(api, fields) - estimate_tokens(api, longest), size - 1)
    return fields, 0


async def _given_prompts(request: RouteRequest, fields: dict[str, Any], sizes: list[int]) -> list[Prompt] | None:
    """Those of a body that carries ids, with their hashes ready."""

    def read() -> list[Prompt] | None:
        batch = given_ids(request.route, fields)
        if batch:
            for size in sizes:
                max(batch, key=lambda each: each.tokens).hashes(size)
        return batch

    return read() if len(request.body.raw) <= _INLINE_IDS_BYTES else await asyncio.to_thread(read)
