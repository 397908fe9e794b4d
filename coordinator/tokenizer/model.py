"""A model's tokenizer as the front ends use it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

from coordinator.config.schema import ModelConfig
from coordinator.core.blocks import ID_BYTES, unpack_ids
from coordinator.core.records import Divergence
from coordinator.tokenizer.backend import TokenizerBackend
from coordinator.tokenizer.cache import PieceCache
from coordinator.tokenizer.divergence import RecentPrompts, find_divergence
from coordinator.tokenizer.incremental import EncodingPlan, IncrementalEncoder
from coordinator.tokenizer.locate import Origin, origin_of
from coordinator.tokenizer.offload import JobThread
from coordinator.tokenizer.prompt import Prompt, TokenizeError, no_pause
from engine_adapters.chat.architecture import is_hybrid
from engine_adapters.chat.errors import RenderError, malformed_requests
from engine_adapters.chat.rendered import Rendered
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.chat.routes import CHAT_ROUTES
from engine_adapters.chat.splitting import safe_splitter
from engine_adapters.profile import Route

Body = dict[str, Any]

CACHE_BYTES = 128 << 20
RECENT_BYTES = 32 << 20

# Each of these stands for a few milliseconds of the event loop's time.
_INLINE_BODY_BYTES = 512 << 10
_INLINE_ITEMS = 256
_INLINE_NEW_CHARS = {"fastokens": 16_384, "tokenizers": 4096}

_HUGE_BODY_BYTES = 1 << 20


class ModelTokenizer:
    """Turns one model's requests into token ids and block hashes, off the event loop when they are long."""

    def __init__(
        self, renderer: ChatRenderer, cache_bytes: int = CACHE_BYTES, recent_bytes: int = RECENT_BYTES
    ) -> None:
        self.hybrid = is_hybrid(renderer.config)
        self.generation_config = renderer.generation_config
        self._renderer = renderer
        splitter = safe_splitter(renderer.tokenizer, renderer.markers)
        self._encoder = IncrementalEncoder(TokenizerBackend(renderer), splitter, PieceCache(cache_bytes))
        self._recent = RecentPrompts(recent_bytes)
        self._inline_new_chars = _INLINE_NEW_CHARS[self.backend]
        # Huge prompts take seconds, so they queue apart from those that take milliseconds.
        self._long_thread = JobThread(most_jobs=1024)
        self._huge_thread = JobThread(most_jobs=16)

    @classmethod
    def load(cls, settings: ModelConfig) -> Self:
        """Blocks, for seconds the first time."""
        source = settings.tokenizer
        if source is None:
            raise TokenizeError("no tokenizer is known for this model; set tokenizer to a folder or a hub name")
        try:
            return cls(
                ChatRenderer.load(
                    source,
                    chat_template=settings.chat_template,
                    chat_template_kwargs=settings.chat_template_kwargs,
                    content_format=settings.chat_template_content_format,
                    trust_remote_code=settings.trust_remote_code,
                )
            )
        except RenderError as error:
            raise TokenizeError(str(error)) from None
        except Exception as error:  # The tokenizers library raises the base class.
            raise TokenizeError(f"{source}: the tokenizer does not load: {error}") from error

    @property
    def renderer(self) -> ChatRenderer:
        return self._renderer

    @property
    def backend(self) -> str:
        """The library in use: "fastokens" or "tokenizers"."""
        return self._encoder.backend.name

    @property
    def cached_bytes(self) -> int:
        return self._encoder.cache.used_bytes + self._recent.used_bytes

    def encode(self, route: Route, body: Body, dialect: str, remember: bool = True) -> list[Prompt]:
        """One prompt for each entry of the batch."""
        return self._finish(self._plan(route, body, dialect), dialect, (), remember, no_pause)

    async def encode_async(
        self, route: Route, body: Body, dialect: str, body_bytes: int, block_sizes: Sequence[int], remember: bool = True
    ) -> list[Prompt]:
        """As `encode`, with the hashes ready. The body must not change until this returns."""
        plans = None
        if body_bytes <= _INLINE_BODY_BYTES and _count_items(body) <= _INLINE_ITEMS:
            plans = self._plan(route, body, dialect)
            if sum([plan.new_chars for plan in plans]) <= self._inline_new_chars:
                return self._finish(plans, dialect, block_sizes, remember, no_pause)

        def job(pause: Callable[[], None]) -> list[Prompt]:
            # Planning again finds the prefix that a job ahead of this one has just tokenized.
            batch = [plan.rendered for plan in plans] if plans else self._render(route, body, dialect)
            prompts = []
            for rendered in batch:
                prompts += self._finish([self._encoder.plan(rendered)], dialect, block_sizes, remember, pause)
                pause()
            return prompts

        return await (self._huge_thread if body_bytes > _HUGE_BODY_BYTES else self._long_thread).run(job, body_bytes)

    def encode_continuation(self, text: str) -> list[int]:
        """With no special tokens."""
        plan = self._encoder.plan(Rendered([text]))
        return self._encoder.finish(plan, remember=False, pause=no_pause).token_ids()

    def divergence(self, route: Route, body: Body, dialect: str) -> Divergence | None:
        """For the first prompt of a batch. It changes nothing. Call it in a thread: it reads every recent prompt."""
        rendered = self._render(route, body, dialect)[0]
        ids = self._encoder.finish(self._encoder.plan(rendered), remember=False, pause=no_pause).packed_ids()
        found = find_divergence(ids, self._recent.newest_first(dialect.partition("#")[0]))
        if found is None:
            return None
        position, lost_tokens = found
        return Divergence(position, *self._origin(route, body, rendered, ids, position), lost_tokens)

    async def origin(
        self, route: Route, body: Body, dialect: str, prompt: Prompt, position: int, body_bytes: int
    ) -> Origin:
        """The part of the body from which one token of its prompt came. Raises TokenizeError."""

        def job(pause: Callable[[], None]) -> Origin:
            return self._origin(route, body, self._render(route, body, dialect)[0], prompt.packed_ids(), position)

        return await (self._huge_thread if body_bytes > _HUGE_BODY_BYTES else self._long_thread).run(job, body_bytes)

    def _origin(self, route: Route, body: Body, rendered: Rendered, ids: bytes, position: int) -> Origin:
        if route not in CHAT_ROUTES or not rendered.segments or rendered.kept is not None:
            return Origin(None, "prompt")
        shared = unpack_ids(ids[len(rendered.before) * ID_BYTES : position * ID_BYTES])
        at = len(self._renderer.decode(shared, skip_special_tokens=False))
        with contextlib.suppress(RenderError), malformed_requests():
            return origin_of(body, rendered.text, at)
        return Origin(None, "unknown")

    def _render(self, route: Route, body: Body, dialect: str) -> list[Rendered]:
        try:
            return self._renderer.render(route, body, dialect)
        except RenderError as error:
            raise TokenizeError(str(error)) from None

    def _plan(self, route: Route, body: Body, dialect: str) -> list[EncodingPlan]:
        return [self._encoder.plan(rendered) for rendered in self._render(route, body, dialect)]

    def _finish(
        self,
        plans: list[EncodingPlan],
        dialect: str,
        block_sizes: Sequence[int],
        remember: bool,
        pause: Callable[[], None],
    ) -> list[Prompt]:
        prompts = [self._encoder.finish(plan, remember, pause) for plan in plans]
        for prompt in prompts:
            for block_size in block_sizes:
                prompt.hashes(block_size, pause)
            if remember:
                self._recent.add(prompt, dialect.partition("#")[0])
        return prompts


def _count_items(body: Body) -> int:
    """Messages or batch entries: each costs microseconds of Python, however short it is."""
    if not isinstance(body, dict):
        return 0
    items = body.get("messages") or body.get("input") or body.get("prompt") or body.get("text")
    return len(items) if isinstance(items, list) and items and not isinstance(items[0], int) else 0
