"""Decides whether a reply that broke off can be continued, and by which route."""

from typing import NamedTuple

from coordinator.core.fleet import Instance
from coordinator.proxy.continuation.chat_body import chat_body, has_media
from coordinator.proxy.continuation.chat_writer import ChatApiWriter
from coordinator.proxy.continuation.eligibility import follows_grammar, obstacle, offers_tools
from coordinator.proxy.continuation.parsed import ParsedContinuation
from coordinator.proxy.continuation.prefill import rendering
from coordinator.proxy.continuation.resume import StreamContinuation, WholeContinuation, with_sampling_defaults
from coordinator.proxy.continuation.stream_writer import NotContinuable, Original
from coordinator.proxy.continuation.writers import writer_for
from coordinator.routing.prompts import Prompts, Untokenized
from coordinator.routing.request import RouteRequest
from engine_adapters.chat.dialects import dialect_of
from engine_adapters.chat.renderer import ChatRenderer
from engine_adapters.chat.tools import Json

AnyContinuation = StreamContinuation | ParsedContinuation | WholeContinuation

_UNKNOWN_PROMPT = "its prompt's token ids are not known"


class ServedBy(NamedTuple):
    """The instances behind a reply. They are the same unless the request was split."""

    prefill: Instance
    decode: Instance


def may_continue(request: RouteRequest, served_by: ServedBy) -> bool:
    """False if it is already known that no break of this reply could be continued."""
    is_tokenized = served_by.prefill.token_source == "local" and bool(request.prompts)
    return is_tokenized and obstacle(request.api, request.body.fields) is None


def continue_stream(
    request: RouteRequest, transcript: bytes | None, served_by: ServedBy, prompts: Prompts
) -> StreamContinuation | ParsedContinuation:
    """`transcript` is all that the client has been sent. Raises NotContinuable."""
    original, renderer = _original(request, served_by, prompts)
    if transcript is None:
        raise NotContinuable("its beginning was not kept")
    writer = writer_for(original, transcript)
    if isinstance(writer, ChatApiWriter):
        chat = _as_chat(original, renderer)
        # An engine may have a reasoning parser without our knowing, which shows only in its output.
        if writer.sent.reasoning or not writer.sent_text or not _is_plain(original, chat):
            continuation = ParsedContinuation(original, writer, chat, renderer)
            # The other instances are most likely of the same kind, and the client is better told now.
            if writer.finish_reason is None:
                continuation.edits_for(served_by.decode)
            return continuation
    if not original.knows_prompt:
        raise NotContinuable(_UNKNOWN_PROMPT)
    with rendering():
        writer.match_ids_to_text(renderer.decode)
    return StreamContinuation(original, writer)


def continue_whole(request: RouteRequest, reply: bytes, served_by: ServedBy, prompts: Prompts) -> WholeContinuation:
    """For a reply that is not streamed; one that is not plain text can start again. Raises NotContinuable."""
    original, renderer = _original(request, served_by, prompts)
    if not original.knows_prompt or (original.api.is_chat and not _is_plain(original, _as_chat(original, renderer))):
        raise NotContinuable("it is not plain text")
    return WholeContinuation(original, reply)


def _original(request: RouteRequest, served_by: ServedBy, prompts: Prompts) -> tuple[Original, ChatRenderer]:
    if why := obstacle(request.api, request.body.fields):
        raise NotContinuable(why)
    prefill, decode = served_by
    prompt = (request.prompts or {}).get(prefill.dialect)
    if prompt is None or prefill.token_source != "local":
        raise NotContinuable(_UNKNOWN_PROMPT)
    try:
        tokenizer = prompts.tokenizer(request.model)
    except Untokenized:
        raise NotContinuable(_UNKNOWN_PROMPT) from None

    def encode(text: str) -> list[int]:
        # JSON can carry half of a surrogate pair, which no tokenizer takes.
        return tokenizer.encode_continuation(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    original = Original(
        request.api,
        with_sampling_defaults(request.route, request.body.fields, decode, tokenizer.generation_config),
        prompt.token_ids(),
        encode,
        decode.profile,
        dialect_of(prefill.dialect),
        prompt.tokens,
        decode.output_parsers,
        decode.max_model_len,
    )
    return original, tokenizer.renderer


def _as_chat(original: Original, renderer: ChatRenderer) -> Json:
    with rendering():
        return chat_body(original, renderer.traits(original.dialect))


def _is_plain(original: Original, chat: Json) -> bool:
    """Whether a completion of its ids gives the same text as its own route would."""
    may_reason = original.parses_reasoning or chat.get("include_reasoning") is False
    with rendering():
        return not (may_reason or offers_tools(chat) or follows_grammar(chat) or has_media(chat))
