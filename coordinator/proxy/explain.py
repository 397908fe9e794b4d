"""Answers the admin port's /explain: where a request would go and why, without serving it."""

import asyncio
from typing import Any

import msgspec

from coordinator.core.errors import RoutingError
from coordinator.core.fleet import RankId
from coordinator.ipc.front_end import ExplainReply, ExplainRequest
from coordinator.proxy.errors import ApiError
from coordinator.routing.paths import evident_route
from coordinator.routing.prompts import Untokenized
from coordinator.routing.request import RouteRequest
from coordinator.routing.router import RoutingCore
from coordinator.tokenizer.prompt import TokenizeError


async def explain(core: RoutingCore, call: ExplainRequest) -> ExplainReply:
    try:
        return ExplainReply(call.id, 200, await _explanation(core, call))
    except RoutingError as refusal:
        error = ApiError.of(refusal)
        return ExplainReply(call.id, error.status, error.document("/explain"))


async def _explanation(core: RoutingCore, call: ExplainRequest) -> dict[str, Any]:
    body = await core.parse_in_turns(call.body)
    request = core.read(evident_route(body.fields), body)
    problem = await core.tokenize(request, remember=False)
    wanted = request.for_scheduler()
    if call.only_instance is not None:
        wanted = msgspec.structs.replace(wanted, only_instance=call.only_instance, handoff=False)
    placement = await core.conductor.explain(wanted)
    instance = core.catalog.instances.get(placement.rank[0])
    prompt = (request.prompts or {}).get(instance.dialect) if instance else None
    document = {
        "prompt_tokens": prompt.tokens if prompt and request.batch_size is None else request.prompt_tokens,
        "reason": core.catalog.reason_for(wanted, placement),
        "chosen": _rank(placement.rank),
        "candidates": msgspec.to_builtins(placement.candidates),
        "miss_cause": placement.miss_cause,
    }
    if placement.decode_rank is not None:
        document["decode"] = _rank(placement.decode_rank)
    if problem is not None:
        document["fallback"] = {"reason": problem.reason, "detail": str(problem)}
    if (
        instance
        and instance.token_source == "local"
        and (divergence := await _divergence(core, request, instance.dialect))
    ):
        document["divergence"] = divergence
    if call.token_ids:
        document["token_ids"] = prompt.token_ids() if prompt else None
    return document


def _rank(rank: RankId) -> dict[str, object]:
    return {"instance": rank[0], "dp_rank": rank[1]}


async def _divergence(core: RoutingCore, request: RouteRequest, dialect: str) -> object:
    try:
        compare = core.prompts.tokenizer(request.model).divergence
        return msgspec.to_builtins(await asyncio.to_thread(compare, request.route, request.body.fields, dialect))
    except (Untokenized, TokenizeError):
        return None
