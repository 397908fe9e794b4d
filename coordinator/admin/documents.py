"""JSON in and out with msgspec, whose types the rest of the project shares, and their place in /openapi.json."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request, Response
from msgspec import Struct

T = TypeVar("T")

_REFERENCE = "#/components/schemas/{name}"
_named: dict[str, Any] = {}


class ErrorDetail(Struct):
    """What went wrong, and the HTTP status."""

    message: str
    code: int


class ErrorDocument(Struct):
    """The body of every error reply."""

    error: ErrorDetail


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(document), status, headers, media_type="application/json")


def error_reply(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_reply(ErrorDocument(ErrorDetail(message, status)), status, headers)


async def read_json(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode((await request.body()).removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise HTTPException(400, re.sub(r"`\$\.?", "`", str(error))[:500]) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise HTTPException(400, "the body is not valid JSON") from None


def described(reply: Any, *errors: int, status: int = 200, body: Any = None) -> dict[str, Any]:
    """Keyword arguments for a route's decorator."""
    responses = {status: _content(reply)} | dict.fromkeys((*errors, 401, 403), _content(ErrorDocument))
    extra = {"requestBody": {"required": True, **_content(body)}} if body else None
    return {"status_code": status, "responses": responses, "openapi_extra": extra}


def named_schemas() -> dict[str, Any]:
    return _named


def _content(kind: Any) -> dict[str, Any]:
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    _named.update(components)
    return {"content": {"application/json": {"schema": schema}}}
