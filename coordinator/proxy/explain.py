"""Answers the supervisor's questions about a request body, without serving it."""

import asyncio
from typing import Any

import msgspec

from coordinator.core.fleet import RankId
from coordinator.ipc.front_end import ExplainReply, ExplainRequest, Tokenize, Tokenized
from coordinator.proxy.errors import ApiError
from coordinator.proxy.job import Job, job_of_body
from coordinator.proxy.shared import Shared
from coordinator.routing.body import JsonBody
from coordinator.routing.prompts import Untokenized
from coordinator.tokenizer.prompt import TokenizeError
from engine_adapters.profile import Route

_ROUTE_BY_KEY: dict[str, Route] = {
    "prompt": "completions",
    "messages": "chat",
    "input": "responses",
    "text": "generate",
    "input_ids": "generate",
}


async def explain(shared: Shared, request: ExplainRequest) -> ExplainReply:
    try:
        return ExplainReply(request.id, 200, await _explanation(shared, request))
    except ApiError as error:
        return ExplainReply(request.id, error.status, error.document("/explain"))


async def _explanation(shared: Shared, request: ExplainRequest) -> dict[str, Any]:
    body = JsonBody.parse(request.body, shared.config.listen.max_json_depth)
    job = job_of_body(_route_of(body), body, shared.catalog, None, shared.config)
    prompts, problem = await shared.prompts.add_keys(job, shared.layouts(job.model), remember=False)
    demand = job.demand()
    if request.only_instance is not None:
        demand = msgspec.structs.replace(demand, only_instance=request.only_instance, handoff=False)
    placement = await shared.placer.explain(demand)
    instance = shared.catalog.instances.get(placement.rank[0])
    prompt = prompts.get(instance.dialect) if instance else None
    document = {
        "prompt_tokens": prompt.tokens if prompt and job.batch_size is None else job.prompt_tokens,
        "reason": placement.reason,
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
        and (divergence := await _divergence(shared, job, instance.dialect))
    ):
        document["divergence"] = divergence
    if request.token_ids:
        document["token_ids"] = prompt.token_ids() if prompt else None
    return document


async def tokenize(shared: Shared, request: Tokenize) -> Tokenized:
    await shared.prompts.wait_for_tokenizer(request.model)
    try:
        tokenizer = shared.prompts.tokenizer(request.model)
        body = JsonBody.parse(request.body, shared.config.listen.max_json_depth)
        prompts = await tokenizer.encode_async(
            request.route, body.fields, request.dialect, len(body.raw), (), remember=False
        )
    except (Untokenized, TokenizeError, ApiError) as error:
        return Tokenized(request.id, None, str(error))
    return Tokenized(request.id, prompts[0].token_ids(), hybrid=tokenizer.hybrid)


def _route_of(body: JsonBody) -> Route:
    route = next((route for key, route in _ROUTE_BY_KEY.items() if key in body.fields), None)
    if route is None:
        raise ApiError(
            400, "invalid_request", 'the body must have "prompt", "messages", "input", "text" or "input_ids"'
        )
    return "messages" if route == "chat" and "system" in body.fields else route


def _rank(rank: RankId) -> dict[str, object]:
    return {"instance": rank[0], "dp_rank": rank[1]}


async def _divergence(shared: Shared, job: Job, dialect: str) -> object:
    try:
        compare = shared.prompts.tokenizer(job.model).divergence
        return msgspec.to_builtins(await asyncio.to_thread(compare, job.route, job.body.fields, dialect))
    except (Untokenized, TokenizeError):
        return None
