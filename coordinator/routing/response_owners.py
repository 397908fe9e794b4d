"""Which rank stores each /v1/responses reply, and which tenant may use it."""

from collections import OrderedDict

from coordinator.core.fleet import RankId
from coordinator.ipc.conductor import ResponseHeld

MAX_RESPONSES = 200_000


class ResponseOwners:
    """The rank and the tenant of each of the latest stored responses."""

    def __init__(self) -> None:
        self._held: OrderedDict[str, ResponseHeld] = OrderedDict()

    def rank_of(self, response_id: str) -> RankId | None:
        return held.rank if (held := self._held.get(response_id)) is not None else None

    def is_another_tenants(self, response_id: str, tenant: str | None) -> bool:
        return (held := self._held.get(response_id)) is not None and held.tenant != tenant

    def add(self, held: ResponseHeld) -> None:
        # vLLM lets a client choose its response's id, which must not make somebody else's its own.
        if not self.is_another_tenants(held.response_id, held.tenant):
            self._held[held.response_id] = held
            if len(self._held) > MAX_RESPONSES:
                self._held.popitem(last=False)
