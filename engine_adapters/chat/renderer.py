"""One model's way from a request to its ids, with no cache: what an engine does, and what the router predicts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol, Self

from tokenizers import Tokenizer

from engine_adapters.apis import APIS
from engine_adapters.chat import deepseek_markup, harmony, harmony_turns
from engine_adapters.chat.architecture import native_format
from engine_adapters.chat.conversation import MEDIA, Chat
from engine_adapters.chat.deepseek_v4 import DeepSeekV4
from engine_adapters.chat.deepseek_v32 import DeepSeekV32
from engine_adapters.chat.dialects import WORKER_DIALECT, dialect_of
from engine_adapters.chat.errors import RenderError, malformed_requests
from engine_adapters.chat.files import ModelFiles, load_files
from engine_adapters.chat.rendered import Rendered, cut_at_media
from engine_adapters.chat.routes import CHAT_ROUTES, as_chat, id_prompts, text_prompts, truncation
from engine_adapters.chat.template import ContentFormat, Template
from engine_adapters.chat.tools import Json
from engine_adapters.chat.traits import EFFORTS, TemplateTraits, effort_probe, least_effort
from engine_adapters.engines.dialect import Dialect
from engine_adapters.profile import Route

log = logging.getLogger(__name__)


class ChatFormat(Protocol):
    """A model's way of writing a chat as text: a Jinja template, or code in its place."""

    def render(self, body: Json, dialect: Dialect, defaults: Json) -> tuple[Chat, list[str]]: ...


class ChatRenderer:
    """Turns a request into the text and ids that an engine makes of it; safe to share between threads."""

    def __init__(
        self, files: ModelFiles, template: str | None, default_options: Json, content_format: ContentFormat
    ) -> None:
        self.config = files.config
        self.generation_config = files.generation_config
        self.tokenizer = Tokenizer.from_str(files.export.definition)
        self._files = files
        self._defaults = default_options
        self._traits: dict[str, TemplateTraits] = {}
        self._before, self._after = _added_ids(self.tokenizer)

        sources = {"default": template} if template else files.export.templates
        if not sources and files.processor_template:
            sources = {"default": files.processor_template}
        self._formats: dict[str, ChatFormat]
        native = native_format(files.config, has_template=bool(sources))
        self._harmony = harmony.Harmony(self.tokenizer) if files.config.get("model_type") == "gpt_oss" else None
        if self._harmony and self._harmony.problem:
            log.warning("%s", self._harmony.problem)
        self._escapes = native == "deepseek_v4" or self._harmony is not None
        self._split_escaped = harmony.split_escaped if self._harmony else deepseek_markup.split_escaped
        if native:
            encoder = DeepSeekV4(files.official_efforts) if native == "deepseek_v4" else DeepSeekV32()
            self._formats = {"default": encoder}
            self._framing = deepseek_markup.USER + deepseek_markup.ASSISTANT + deepseek_markup.EOS
        else:
            special = files.export.special_tokens
            self._formats = {name: Template(source, special, content_format) for name, source in sources.items()}
            self._framing = "".join(sources.values()) + str(special.get("eos_token", ""))

    @classmethod
    def load(
        cls,
        name_or_folder: str | Path,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Json | None = None,
        content_format: ContentFormat = "auto",
        trust_remote_code: bool = False,
    ) -> Self:
        """`chat_template` names a file. Blocks, and raises RenderError with the cause."""
        try:
            template = Path(chat_template).read_text(encoding="utf-8-sig") if chat_template else None
        except (OSError, ValueError) as error:
            raise RenderError(f"the chat template {chat_template} cannot be read: {error}") from None
        files = load_files(str(name_or_folder), trust_remote_code)
        return cls(files, template, chat_template_kwargs or {}, content_format)

    @property
    def definition(self) -> str:
        """The tokenizer in the format of tokenizer.json."""
        return self._files.export.definition

    @property
    def speaks_harmony(self) -> bool:
        return self._harmony is not None

    @cached_property
    def markers(self) -> list[str]:
        """The added tokens that frame a chat's turns."""
        added = self.tokenizer.get_added_tokens_decoder().values()
        return sorted(token.content for token in added if token.content.strip() and token.content in self._framing)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        found: list[Any] = [self._special_id("eos_token")]
        for config in (self.config, self.generation_config):
            ids = config.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if isinstance(token, int))

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        """The same vocabulary with no added tokens."""
        literal = Tokenizer(self.tokenizer.model)
        literal.normalizer = self.tokenizer.normalizer
        literal.pre_tokenizer = self.tokenizer.pre_tokenizer
        return literal

    def render(self, route: Route, body: Json, dialect: str = WORKER_DIALECT) -> list[Rendered]:
        """One entry for each prompt of the batch. Ids that the body carries are passed on unchecked."""
        with malformed_requests():
            rules = dialect_of(dialect)
            kept = truncation(body, rules)
            if (given := id_prompts(route, body, rules)) is not None:
                return [Rendered(before=ids, kept=kept) for ids in given]
            if route in CHAT_ROUTES:
                return [self._conversation(route, body, rules, kept)]
            texts = text_prompts(route, body)
            special = not rules.reads_token_options or bool(body.get("add_special_tokens", True))
            has_media = any(map(body.get, APIS[route].media_keys))
            # Only the model knows its placeholder, so nothing of a raw prompt with an image is certain.
            return [self._framed([MEDIA + text if has_media else text], special, has_media, kept) for text in texts]

    def encode(self, route: Route, body: Json, dialect: str = WORKER_DIALECT) -> list[list[int]]:
        """The ids of each prompt of the batch. A prompt with an image is refused."""
        batch = self.render(route, body, dialect)
        if any(rendered.unknown_tokens for rendered in batch):
            raise RenderError("only text content is supported")
        return [self.ids(rendered) for rendered in batch]

    def chat_text(self, body: Json, dialect: Dialect) -> str:
        """The text of a chat completion without media. Marks that are to stay ordinary text are still escaped."""
        with malformed_requests():
            return "".join(self._chat(body, dialect, None).segments)

    def encode_chat(self, body: Json, dialect: str = WORKER_DIALECT) -> list[int]:
        return self.encode("chat", body, dialect)[0]

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.ids(self._framed([text], add_special_tokens, has_media=False, kept=None))

    def ids(self, rendered: Rendered) -> list[int]:
        with malformed_requests():
            ids = list(rendered.before)
            if not all(type(token) is int and token >= 0 for token in ids):
                raise RenderError("token ids must be integers, and not negative")
            for segment in rendered.segments:
                ids += self.segment_ids(segment)
            ids += rendered.after
            return ids[rendered.kept] if rendered.kept else ids

    def segment_ids(self, segment: str) -> list[int]:
        if not (self._escapes and deepseek_markup.ESCAPE in segment):
            return _text_ids(self.tokenizer, segment)
        ids = []
        for text, literal in self._split_escaped(segment):
            ids += _text_ids(self._literal_tokenizer if literal else self.tokenizer, text)
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def traits(self, dialect: Dialect) -> TemplateTraits:
        def prompt_for(effort: str) -> str | None:
            if effort == "none" and self._harmony and "chat" in dialect.harmony_routes:
                return None
            try:
                return self._chat(effort_probe(effort), dialect, None).text
            except RenderError:
                return None

        if dialect.name not in self._traits:
            default = self._formats.get("default")
            is_template = isinstance(default, Template)
            traits = default.traits(dialect) if isinstance(default, Template) else TemplateTraits(inline_system=False)
            effort = least_effort({effort: prompt_for(effort) for effort in EFFORTS})
            self._traits[dialect.name] = replace(traits, least_effort=effort, written_in_code=not is_template)
        return self._traits[dialect.name]

    def _conversation(self, route: Route, body: Json, dialect: Dialect, kept: slice | None) -> Rendered:
        in_harmony = self._harmony if route in dialect.harmony_routes else None
        if in_harmony and route == "responses":
            return Rendered([in_harmony.text(harmony_turns.from_responses(body, dialect))])
        if route == "chat":
            # A chat's schema takes an empty list of tools for none; one that a conversion leaves empty stays a list.
            chat = body | {"tools": None} if body.get("tools") == [] else body
        else:
            chat = as_chat(route, body, dialect, self.traits(dialect))
        if in_harmony:
            return Rendered([in_harmony.text(harmony_turns.from_chat(chat, dialect))])
        return self._chat(chat, _name_first(dialect.name) if route == "responses" else dialect, kept)

    def _chat(self, body: Json, dialect: Dialect, kept: slice | None) -> Rendered:
        if dialect.reads_request_template and body.get("chat_template"):
            raise RenderError("a chat template that comes with a request is not run")
        chat_format = (self._formats.get("tool_use") if body.get("tools") else None) or self._formats.get("default")
        if chat_format is None:
            raise RenderError("the tokenizer has no chat template; set chat_template to the file that the engines use")
        chat, segments = chat_format.render(body, dialect, self._defaults)
        if chat.prefill:
            segments.append(chat.prefill)
        special = dialect.reads_token_options and bool(body.get("add_special_tokens"))
        return self._framed(segments, special, chat.has_media, kept)

    def _framed(self, segments: Sequence[str], special: bool, has_media: bool, kept: slice | None) -> Rendered:
        known, unknown_tokens, texts = cut_at_media(segments) if has_media else (segments, 0, ())
        if unknown_tokens:
            return Rendered(known, self._before if special else (), unknown_tokens=unknown_tokens, after_media=texts)
        return Rendered(known, self._before, self._after, kept=kept) if special else Rendered(known, kept=kept)

    def _special_id(self, name: str) -> int | None:
        token = self._files.export.special_tokens.get(name)
        return self.tokenizer.token_to_id(token) if isinstance(token, str) else None


@cache
def _name_first(dialect: str) -> Dialect:
    """A chat's schema is what reorders a tool call's keys, and responses do not pass through it."""
    return replace(dialect_of(dialect), arguments_first=False)


def _text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this releases the GIL and computes no offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _added_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What `add_special_tokens` puts before and after any text."""
    encoding = tokenizer.encode("a", add_special_tokens=True)
    own = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])
