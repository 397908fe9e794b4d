"""Reads what a gateway sends and writes our answers, as the Gateway API Inference Extension lays them down."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from google.protobuf.struct_pb2 import Value

from coordinator.ext_proc import schema
from coordinator.ext_proc.header_changes import HeaderChanges, HeaderPairs

DESTINATION = "x-gateway-destination-endpoint"
BALANCER_NAMESPACE = "envoy.lb"
SUBSET_NAMESPACE = "envoy.lb.subset_hint"
PIECE_BYTES = 62_000
"""Of a body. Some gateways take no message over 64 KB."""

Phase = Literal[
    "response_body", "request_body", "request_headers", "response_headers", "request_trailers", "response_trailers"
]
_PHASES: tuple[Phase, ...] = (
    "response_body",
    "request_body",
    "request_headers",
    "response_headers",
    "request_trailers",
    "response_trailers",
)


class ProtocolError(Exception):
    """The gateway does not speak the protocol as a picker needs it."""


@dataclass(slots=True)
class GatewayMessage:
    """One part of a request or of its reply."""

    phase: Phase
    is_last: bool = True
    """Whether the request, or the reply, ends with it."""
    body: bytes = b""
    headers: HeaderPairs = field(default_factory=list)
    subset: frozenset[str] | None = None
    """The only endpoints that the request may go to. None allows all."""
    served: str | None = None
    """The endpoint that gave the reply, if the gateway says."""


def decode(raw: bytes) -> GatewayMessage:
    """Raises ProtocolError, or protobuf's DecodeError."""
    given = schema.ProcessingRequest.FromString(raw)
    phase = next(filter(given.HasField, _PHASES), None)
    if phase is None:
        raise ProtocolError("a message has no headers, body or trailers")
    part = getattr(given, phase)
    if phase == "response_body":
        return GatewayMessage(phase, part.end_of_stream, part.body)
    message = GatewayMessage(phase, subset=_subset(given))
    if phase == "request_body":
        message.is_last, message.body = part.end_of_stream, part.body
    elif phase in ("request_headers", "response_headers"):
        _check_modes(given)
        message.is_last = part.end_of_stream
        message.headers = [(each.key.lower(), each.raw_value or each.value) for each in part.headers.headers]
        if (served := _metadata(given, BALANCER_NAMESPACE, f"{DESTINATION}-served")) is not None:
            message.served = served.string_value or None
    return message


def _check_modes(given: Any) -> None:
    """In any other mode the gateway would wait for an answer to the headers, while we wait for the body."""
    if given.HasField("protocol_config"):
        for name in ("request_body_mode", "response_body_mode"):
            if getattr(given.protocol_config, name) != schema.FULL_DUPLEX_STREAMED:
                raise ProtocolError(f"the gateway's ext_proc filter must have {name}: FULL_DUPLEX_STREAMED")


def _metadata(given: Any, namespace: str, key: str) -> Value | None:
    for entry in given.metadata_context.filter_metadata:
        if entry.key == namespace and key in entry.value.fields:
            value: Value = entry.value.fields[key]
            return value
    return None


def _subset(given: Any) -> frozenset[str] | None:
    """Gateways write it as a list, or as one string with commas."""
    if (hint := _metadata(given, SUBSET_NAMESPACE, f"{DESTINATION}-subset")) is None:
        return None
    texts = [hint.string_value, *(each.string_value for each in hint.list_value.values)]
    return frozenset(endpoint for text in texts for endpoint in text.replace(",", " ").split())


def request_head(changes: HeaderChanges, endpoints: Sequence[str]) -> bytes:
    """Sends the request to the first of the endpoints that the gateway can reach."""
    answer, destination = schema.ProcessingResponse(), ",".join(endpoints)
    common = answer.request_headers.response
    common.clear_route_cache = True
    _write_changes(common.header_mutation, changes.with_header(DESTINATION.encode(), destination.encode()))
    answer.dynamic_metadata.fields[BALANCER_NAMESPACE].struct_value.fields[DESTINATION].string_value = destination
    return _encoded(answer)


def response_head(changes: HeaderChanges) -> bytes:
    answer = schema.ProcessingResponse()
    common = answer.response_headers.response
    common.SetInParent()
    _write_changes(common.header_mutation, changes)
    return _encoded(answer)


def body_piece(phase: Literal["request_body", "response_body"], piece: bytes, is_last: bool) -> bytes:
    """The gateway keeps no copy of a body, so all of it must be sent back."""
    answer = schema.ProcessingResponse()
    streamed = getattr(answer, phase).response.body_mutation.streamed_response
    streamed.body, streamed.end_of_stream = piece, is_last
    return _encoded(answer)


def trailers(phase: Literal["request_trailers", "response_trailers"]) -> bytes:
    answer = schema.ProcessingResponse()
    getattr(answer, phase).SetInParent()
    return _encoded(answer)


def own_reply(status: int, headers: HeaderChanges, body: bytes) -> bytes:
    """Has the gateway give the client this, and drop its call to the engine if it has made one."""
    answer = schema.ProcessingResponse()
    reply = answer.immediate_response
    reply.status.code, reply.body = status, body
    _write_changes(reply.headers, headers)
    return _encoded(answer)


def _write_changes(mutation: Any, changes: HeaderChanges) -> None:
    mutation.remove_headers.extend(changes.removed)
    for name, values in changes.replaced.items():
        for position, value in enumerate(values):
            option = mutation.set_headers.add(append_action=schema.APPEND if position else schema.OVERWRITE)
            option.header.key, option.header.raw_value = name, value


def _encoded(answer: Any) -> bytes:
    encoded: bytes = answer.SerializeToString()
    return encoded
