"""Which rank stores each /v1/responses reply, and which tenant may use it."""

import hashlib
import re
import secrets
from collections import OrderedDict

from coordinator.core.fleet import RankId
from coordinator.ipc.conductor import ResponseHeld

MAX_RESPONSES = 200_000

ENDING_CHARS = 17
_ending = re.compile(r"-([0-9a-f]{8})([0-9a-f]{8})").fullmatch


class ResponseOwners:
    """The rank and the tenant of each of the latest stored responses."""

    def __init__(self) -> None:
        self.ids_are_bound = False
        """Whether there are tenants to tell apart, so that each new response's id is bound to its own."""
        self._held: OrderedDict[str, ResponseHeld] = OrderedDict()

    def rank_of(self, response_id: str) -> RankId | None:
        return held.rank if (held := self._held.get(response_id)) is not None else None

    def is_another_tenants(self, response_id: str, tenant: str | None) -> bool:
        if (held := self._held.get(response_id)) is not None:
            return held.tenant != tenant
        found = _ending(response_id[-ENDING_CHARS:]) if self.ids_are_bound else None
        return found is not None and found[2] != _tag(found[1], tenant)

    def add(self, held: ResponseHeld) -> None:
        # vLLM lets a client choose its response's id, which must not make somebody else's its own.
        if self._held.get(held.response_id, held).tenant == held.tenant:
            self._held[held.response_id] = held
            if len(self._held) > MAX_RESPONSES:
                self._held.popitem(last=False)


def bound_id(chosen: object, tenant: str | None) -> str:
    """A new response's id, whose ending shows its tenant to any front end at any later time.

    Nothing can be gained by forging an ending: the engine stores the response under this very id, and under no other.
    """
    start = chosen if isinstance(chosen, str) else f"resp_{secrets.token_hex(16)}"
    nonce = secrets.token_hex(4)
    return f"{start}-{nonce}{_tag(nonce, tenant)}"


def _tag(nonce: str, tenant: str | None) -> str:
    """Ids outlive releases, so this must never change."""
    return hashlib.sha256(f"response owner 1\0{nonce}\0{tenant or ''}".encode()).hexdigest()[:8]
