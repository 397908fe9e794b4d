"""Sends the start of a long prompt ahead as one-token completions, when the scheduler asks for that."""

import asyncio
import logging
from collections.abc import Mapping

import msgspec

from coordinator.core.blocks import unpack_ids
from coordinator.core.placement import Outcome, Slice
from coordinator.routing.body import JsonBody
from coordinator.routing.catalog import Catalog
from coordinator.routing.engine_calls import EngineCalls
from coordinator.routing.request import RouteRequest
from engine_adapters.apis import COMPLETIONS

log = logging.getLogger(__name__)

MAX_SLICED_TOKENS = 1 << 21
"""Each slice repeats all the ids before it."""
_ENCODED_AT_ONCE_TOKENS = 1 << 16

_CHOOSE_THE_CACHE = ("model", "cache_salt", "extra_key", "lora_path")
"""The fields that choose the model, the adapter and the part of the cache. SGLang also takes lists of them."""
_CARRIED_OVER = (*_CHOOSE_THE_CACHE, "priority")
_UNSEEN_INPUTS = {"prompt_embeds", "input_embeds", "image_data", "audio_data", "video_data", "session_params"}
"""With any of these, the engine computes something other than the ids that we know."""
_SKIPS_THE_CACHE = {"echo", "prompt_logprobs", "return_logprob", "return_hidden_states"}
_RULED_OUT = frozenset(_UNSEEN_INPUTS | _SKIPS_THE_CACHE)


def can_slice(request: RouteRequest) -> bool:
    """Whether we know all the ids of its one prompt, and the engine will look for them in its cache."""
    fields = request.body.fields
    if not request.has_all_ids or request.prompt_tokens > MAX_SLICED_TOKENS:
        return False
    if not all(isinstance(fields.get(name), str | None) for name in _CHOOSE_THE_CACHE):
        # A slice would go without it, and leave the prompt in the cache that everybody shares.
        return False
    given = (fields[name] for name in fields.keys() & _RULED_OUT)
    return all(value is None or value is False for value in given) and (request.batch_size or 1) == 1


class SliceSender:
    """Builds and sends the slices of one request."""

    def __init__(self, request: RouteRequest, engines: EngineCalls) -> None:
        self._request = request
        self._engines = engines
        self._dialect: str | None = None
        self._encoded_ids = b""
        """The ids of the longest slice so far, as JSON with no brackets. The next slice only adds to them."""
        self._encoded_tokens = 0

    async def send(self, part: Slice, catalog: Catalog) -> Outcome:
        """A slice that fails has only cost time: the request itself will compute what is missing."""
        request, instance = self._request, catalog.instances.get(part.rank[0])
        if instance is None or part.rank not in catalog.pins or instance.dialect not in (request.prompts or ()):
            return Outcome(succeeded=False)
        ids = await self._ids_as_json(instance.dialect, part.tokens)
        body = self._completion(ids).body_for(instance, catalog.pins[part.rank])
        try:
            reply = await self._engines.post(part.rank, COMPLETIONS.path, body, request.credentials)
        except OSError as error:
            log.debug("a slice failed on %s rank %d: %s", *part.rank, error)
            return Outcome(succeeded=False)
        return Outcome(not COMPLETIONS.is_aborted(reply), COMPLETIONS.cached_tokens(reply), 1)

    def _completion(self, ids: bytes) -> RouteRequest:
        request = self._request
        given: Mapping[str, object] = request.body.fields | request.edits
        fields = {name: given[name] for name in _CARRIED_OVER if isinstance(given.get(name), str | int)}
        prompt = msgspec.Raw(b"[%b]" % ids)
        body = JsonBody.of_members(fields | {"prompt": prompt, "max_tokens": 1, "temperature": 0})
        completion = RouteRequest("completions", body, request.model, request.adapter, request.salt)
        completion.priority, completion.has_team_priority = request.priority, request.has_team_priority
        return completion

    async def _ids_as_json(self, dialect: str, tokens: int) -> bytes:
        goes_on = dialect == self._dialect and tokens > self._encoded_tokens
        parts, first = ([self._encoded_ids], self._encoded_tokens) if goes_on else ([], 0)
        assert self._request.prompts is not None
        for start in range(first, tokens, _ENCODED_AT_ONCE_TOKENS):
            if start > first:
                await asyncio.sleep(0)
            packed = self._request.prompts[dialect].packed_range(start, min(start + _ENCODED_AT_ONCE_TOKENS, tokens))
            parts.append(msgspec.json.encode(unpack_ids(packed))[1:-1])
        self._dialect, self._encoded_ids, self._encoded_tokens = dialect, b",".join(filter(None, parts)), tokens
        return self._encoded_ids
