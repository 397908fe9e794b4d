"""Answers the admin port's /explain: where a request would go and why, without serving it."""

import asyncio

import msgspec

from coordinator.core.errors import RoutingError
from coordinator.core.explanation import ChosenRank, Explanation, NotTokenized
from coordinator.core.placement import Placement, PlacementRequest
from coordinator.core.records import Divergence
from coordinator.ipc.front_end import ExplainReply, ExplainRequest
from coordinator.proxy.errors import ApiError
from coordinator.routing.paths import evident_route
from coordinator.routing.prompts import Untokenized
from coordinator.routing.request import RouteRequest
from coordinator.routing.router import RoutingCore
from coordinator.scheduler.filters import has_room
from coordinator.tokenizer.prompt import TokenizeError


async def explain(core: RoutingCore, call: ExplainRequest) -> ExplainReply:
    try:
        return ExplainReply(call.id, 200, msgspec.to_builtins(await _explanation(core, call)))
    except RoutingError as refusal:
        error = ApiError.of(refusal)
        return ExplainReply(call.id, error.status, error.document("/explain"))


async def _explanation(core: RoutingCore, call: ExplainRequest) -> Explanation:
    body = await core.parse_in_turns(call.body)
    request = core.read(evident_route(body.fields), body)
    problem = await core.tokenize(request, remember=False)
    wanted = request.for_scheduler()
    if call.only_instance is not None:
        wanted = msgspec.structs.replace(wanted, only_instance=call.only_instance, handoff=False)
    placement = await core.conductor.explain(wanted)
    instance = core.catalog.instances.get(placement.rank[0])
    prompt = (request.prompts or {}).get(instance.dialect) if instance else None
    explanation = Explanation(
        prompt.tokens if prompt and request.batch_size is None else request.prompt_tokens,
        core.catalog.reason_for(wanted, placement),
        ChosenRank(*placement.rank),
        placement.candidates,
        placement.exact_miss_cause,
        _warnings(core, wanted, placement),
    )
    if placement.decode_rank is not None:
        explanation.decode = ChosenRank(*placement.decode_rank)
    if placement.rendering_differs is not None:
        explanation.rendering_differs = placement.rendering_differs
    if problem is not None:
        explanation.fallback = NotTokenized(problem.reason, str(problem))
    if (
        instance
        and instance.token_source == "local"
        and (divergence := await _divergence(core, request, instance.dialect))
    ):
        explanation.divergence = divergence
        if explanation.miss_cause in (None, "new_prefix") and divergence.lost_tokens <= (
            explanation.prompt_tokens - placement.cached_tokens
        ):
            explanation.miss_cause = "diverged"
    if call.token_ids:
        explanation.token_ids = prompt.token_ids() if prompt else None
    return explanation


def _warnings(core: RoutingCore, wanted: PlacementRequest, placement: Placement) -> list[str]:
    """A prompt that fits nowhere is placed all the same, for the engine to refuse."""
    prompt_tokens = wanted.keys[0].tokens if wanted.keys else wanted.prompt_tokens
    output_tokens, warnings = wanted.max_output_tokens or 1, []
    for name, _ in filter(None, (placement.rank, placement.decode_rank)):
        instance = core.catalog.instances.get(name)
        if instance is not None and not has_room(instance, prompt_tokens, output_tokens):
            limits = {"context": instance.max_model_len, "KV cache": instance.capacity_tokens}
            sizes = " and ".join(f"whose {what} holds {size:,} tokens" for what, size in limits.items() if size)
            warnings.append(
                f"A prompt of {prompt_tokens:,} tokens and a reply of {output_tokens:,} do not fit {name}, {sizes}."
            )
    return warnings


async def _divergence(core: RoutingCore, request: RouteRequest, dialect: str) -> Divergence | None:
    try:
        compare = core.prompts.tokenizer(request.model).divergence
        return await asyncio.to_thread(compare, request.route, request.body.fields, dialect)
    except (Untokenized, TokenizeError):
        return None
