"""The body fields with which each engine pins a rank and hands a request from prefill to decode."""

import secrets
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from engine_adapters.apis import Api
from engine_adapters.apis.fields import REMOVE as REMOVE
from engine_adapters.apis.fields import Body
from engine_adapters.apis.fields import Edits as Edits
from engine_adapters.profile import HandoffKind

ROUTER_ONLY_FIELDS = frozenset(
    {
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "routed_dp_rank",
        "data_parallel_rank",
        "disagg_prefill_dp_rank",
    }
)
"""From a client, these would pick a rank or make an engine connect to a host of the client's choosing."""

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


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


def can_split(kind: HandoffKind, batch_size: int | None) -> bool:
    """vLLM's connectors describe one prompt's blocks, so a decode instance computes a batch by itself."""
    return kind == "bootstrap" or (batch_size or 1) == 1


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


def layerwise_decode_edits(callback_url: str) -> Edits:
    return {"kv_transfer_params": {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": callback_url}}


def callback_request_id(callback: Mapping[str, Any]) -> str:
    """The X-Request-Id inside the engine's "chatcmpl-ID" or "cmpl-ID-0". Our ids have no hyphen."""
    parts = str(callback.get("request_id")).split("-")
    return parts[1] if len(parts) > 1 else parts[0]


def bootstrap_edits(host: str, port: int, prefill_pin: int, prefill_ranks: int, batch_size: int | None) -> Edits:
    """The same for both legs. SGLang prefills on rank `room % ranks`, so the room is also the pin."""

    def room() -> int:
        return secrets.randbelow((1 << 63) // prefill_ranks - 1) * prefill_ranks + prefill_pin % prefill_ranks

    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    if batch_size is None:
        return {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room()}
    return {
        "bootstrap_host": [host] * batch_size,
        "bootstrap_port": [port] * batch_size,
        "bootstrap_room": [room() for _ in range(batch_size)],
    }
