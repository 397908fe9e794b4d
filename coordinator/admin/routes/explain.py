"""Where a request would go, and why."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from coordinator.admin.documents import described, json_reply
from coordinator.core.explanation import Explanation
from coordinator.ipc.front_end import ExplainReply, ExplainRequest
from coordinator.supervisor.runtime import Runtime

EXPLAIN_SECONDS = 60.0


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.post("/explain", **described(Explanation, 400, 404, 413, 503, body=dict[str, Any]))
    async def explain(request: Request, token_ids: bool = False) -> Response:
        """Takes a completion or chat body, and changes nothing."""
        call = ExplainRequest(0, await request.body(), token_ids)
        replies = await runtime.front_ends.ask(call, ExplainReply, EXPLAIN_SECONDS)
        if not replies:
            raise HTTPException(503, "no front end answered")
        # Only the front end that served a conversation's earlier turn can say where this one departs from it.
        best = max(replies, key=lambda reply: (reply.status == 200, bool(reply.document.get("divergence"))))
        return json_reply(best.document, best.status)

    return routes
