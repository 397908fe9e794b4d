"""The prefill speeds that the scheduler has learnt, in the form that `simulate` reads."""

from fastapi import APIRouter, HTTPException, Response
from msgspec import Struct

from coordinator.admin.documents import described, json_reply
from coordinator.simulate.speeds import SPEEDS_VERSION
from coordinator.supervisor.runtime import Runtime


class RankSpeed(Struct):
    """Prefill seconds = a + b * new + c * new * (total + cached), in tokens."""

    instance: str
    dp_rank: int
    a: float
    b: float
    c: float


class Speeds(Struct):
    """The prefill speeds that the scheduler has learnt, as `simulate --speeds` reads them."""

    version: int
    ranks: list[RankSpeed]


def router(runtime: Runtime) -> APIRouter:
    routes = APIRouter()

    @routes.get("/speeds", **described(Speeds, 503))
    async def speeds() -> Response:
        """Ranks whose speed is not known yet are left out."""
        status = await runtime.conductors.status()
        if status is None:
            raise HTTPException(503, "no conductor answered")
        ranks = [RankSpeed(rank.instance, rank.dp_rank, *rank.load.speed) for rank in status.ranks if rank.load.speed]
        return json_reply(Speeds(SPEEDS_VERSION, ranks))

    return routes
