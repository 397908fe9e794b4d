"""The body fields with which each engine hands a request from prefill to decode."""

import re
import secrets
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from engine_adapters.apis import Api
from engine_adapters.apis.fields import Body, Edits
from engine_adapters.profile import EngineProfile, HandoffKind

Order = Literal["prefill_first", "decode_first", "together"]

ORDER: Mapping[HandoffKind, Order] = {
    "nixl": "prefill_first",
    "ascend_pull": "prefill_first",
    "ascend_layerwise": "decode_first",
    "bootstrap": "together",
}

_ASK_FOR_BLOCKS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_our_id = re.compile(r"([0-9a-f]{32})(?:-[0-9a-f]{16})?(?:[-_]\d+)?$").search


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


def prefill_edits(kind: HandoffKind, api: Api, body: Body, callback: bytes | None = None) -> Edits:
    """For vLLM's connectors: one token, not streamed. `callback` is what decode posted, if it went first."""
    # vllm-ascend hands over only if prefill ends by length, so its one token must not be a stop.
    edits = api.prefill_edits(body, must_end_by_length=kind != "nixl")
    edits["kv_transfer_params"] = _ASK_FOR_BLOCKS if callback is None else msgspec.Raw(callback)
    return edits


def decode_edits(prefill_reply: bytes) -> Edits:
    """Passes on the prefill's parameters unchanged. Without them, decode computes the prompt itself."""
    try:
        parameters = msgspec.json.decode(prefill_reply, type=_PrefillReply).kv_transfer_params
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}
    return {"kv_transfer_params": parameters} if bytes(parameters).startswith(b"{") else {}


def merged(edits: Edits, leg_edits: Edits) -> Edits:
    """vLLM takes a chat's token ids in the object that also carries a hand-off, so neither may replace the other."""
    ours, theirs = edits.get("kv_transfer_params"), leg_edits.get("kv_transfer_params")
    if ours is None or theirs is None:
        return edits | leg_edits
    theirs = msgspec.json.decode(theirs) if isinstance(theirs, msgspec.Raw) else theirs
    return edits | leg_edits | {"kv_transfer_params": theirs | ours}


def layerwise_decode_edits(callback_url: str) -> Edits:
    return {"kv_transfer_params": {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": callback_url}}


def callback_request_id(callback: Mapping[str, Any]) -> str | None:
    """Our 32 hex digits inside the engine's "chatcmpl-ID", "cmpl-ID-0" or "resp_ID_0", where ID may have an ending."""
    found = _our_id(str(callback.get("request_id")))
    return found[1] if found else None


def bootstrap_edits(
    profile: EngineProfile, host: str, port: int, prefill_pin: int, prefill_ranks: int, batch_size: int | None
) -> Edits:
    """The same for both legs. SGLang prefills on rank `room % ranks`, so the room is also the pin.

    Unless it is told that rank outright, a prefill instance without DP attention refuses every rank but its first.
    """

    def room() -> int:
        return secrets.randbelow((1 << 63) // prefill_ranks - 1) * prefill_ranks + prefill_pin % prefill_ranks

    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    rank = {"disagg_prefill_dp_rank": prefill_pin} if profile.names_prefill_rank and prefill_ranks > 1 else {}
    if batch_size is None:
        return {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room(), **rank}
    return {
        "bootstrap_host": [host] * batch_size,
        "bootstrap_port": [port] * batch_size,
        "bootstrap_room": [room() for _ in range(batch_size)],
        **rank,
    }
