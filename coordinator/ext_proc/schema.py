"""The fields of Envoy's `external_processor.proto` that we use, as protobuf classes.

The published classes (`xds-protos`) overwrite files of OpenTelemetry's and Google's own packages when installed.
Only numbers and types travel, so Envoy's enums are plain integers here, and its `oneof`s are plain fields.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

_PACKAGE = "kv_coordinator.ext_proc"

_MESSAGES: dict[str, dict[int, str]] = {
    "ProcessingRequest": {
        2: "HttpHeaders request_headers",
        3: "HttpHeaders response_headers",
        4: "HttpBody request_body",
        5: "HttpBody response_body",
        6: "Empty request_trailers",
        7: "Empty response_trailers",
        8: "Metadata metadata_context",
        11: "ProtocolConfiguration protocol_config",
    },
    "HttpHeaders": {1: "HeaderMap headers", 3: "bool end_of_stream"},
    "HeaderMap": {1: "repeated HeaderValue headers"},
    "HeaderValue": {1: "bytes key", 2: "bytes value", 3: "bytes raw_value"},
    "HttpBody": {1: "bytes body", 2: "bool end_of_stream"},
    "Metadata": {1: "repeated MetadataEntry filter_metadata"},
    "MetadataEntry": {1: "string key", 2: "Struct value"},
    "ProtocolConfiguration": {1: "int32 request_body_mode", 2: "int32 response_body_mode"},
    "ProcessingResponse": {
        1: "PhaseResponse request_headers",
        2: "PhaseResponse response_headers",
        3: "PhaseResponse request_body",
        4: "PhaseResponse response_body",
        5: "Empty request_trailers",
        6: "Empty response_trailers",
        7: "ImmediateResponse immediate_response",
        8: "Struct dynamic_metadata",
    },
    "PhaseResponse": {1: "CommonResponse response"},
    "CommonResponse": {
        2: "HeaderMutation header_mutation",
        3: "BodyMutation body_mutation",
        5: "bool clear_route_cache",
    },
    "HeaderMutation": {1: "repeated HeaderValueOption set_headers", 2: "repeated bytes remove_headers"},
    "HeaderValueOption": {1: "HeaderValue header", 3: "int32 append_action"},
    "BodyMutation": {3: "HttpBody streamed_response"},
    "ImmediateResponse": {1: "HttpStatus status", 2: "HeaderMutation headers", 3: "bytes body"},
    "HttpStatus": {1: "int32 code"},
    "Empty": {},
}

APPEND, OVERWRITE = 0, 2
"""Values of `append_action`. Both add a header that is absent."""
FULL_DUPLEX_STREAMED = 4
"""A body mode."""


def _describe() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(
        name="kv_coordinator/ext_proc.proto", package=_PACKAGE, syntax="proto3", dependency=[struct_pb2.DESCRIPTOR.name]
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{_PACKAGE}.{kind}" if kind in _MESSAGES else f".google.protobuf.{kind}"
    return file


_types = descriptor_pool.Default().AddSerializedFile(_describe().SerializeToString()).message_types_by_name

ProcessingRequest: Any = message_factory.GetMessageClass(_types["ProcessingRequest"])
ProcessingResponse: Any = message_factory.GetMessageClass(_types["ProcessingResponse"])
