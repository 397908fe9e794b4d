"""What spans say of a request: under OpenTelemetry's names for HTTP and GenAI where it has one, else under `kv.`."""

from coordinator.core.records import AttemptRecord, RequestRecord
from engine_adapters.apis import API_BY_PATH

Attributes = dict[str, str | int | float]

_EMBEDDING_PATHS = ("/v1/embeddings", "/v2/embed", "/encode")


def request_attributes(record: RequestRecord, first_token_seconds: float | None) -> Attributes:
    last = record.attempts[-1] if record.attempts else None
    has_failed = (record.status or 0) >= 400
    return _known(
        {
            "url.path": record.path,
            "http.response.status_code": record.status,
            "error.type": (record.error or str(record.status)) if has_failed else None,
            "gen_ai.operation.name": _operation(record.path),
            "gen_ai.request.model": record.model,
            "gen_ai.response.time_to_first_chunk": first_token_seconds,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "kv.estimated": ",".join(record.estimated) or None,
            "kv.team": record.key_name,
            "kv.request_id": record.request_id,
            "kv.instance": last.instance if last else None,
            "kv.dp_rank": last.dp_rank if last else None,
            "kv.attempts": len(record.attempts),
            "kv.reason": record.reason,
            "kv.miss_cause": record.miss_cause,
            "kv.predicted_cached_tokens": record.predicted_cached_tokens,
            "kv.reported_cached_tokens": record.reported_cached_tokens,
            "kv.sliced_tokens": record.sliced_tokens or None,
            **{f"kv.{phase}_seconds": seconds for phase, seconds in record.seconds.items()},
        }
    )


def attempt_attributes(number: int, attempt: AttemptRecord) -> Attributes:
    return _known(
        {
            "kv.attempt": number,
            "kv.instance": attempt.instance,
            "kv.dp_rank": attempt.dp_rank,
            "kv.decode_instance": attempt.decode_instance,
            "kv.decode_dp_rank": attempt.decode_dp_rank,
        }
    )


def _operation(path: str) -> str | None:
    if (api := API_BY_PATH.get(path)) is not None:
        return "chat" if api.is_chat else "text_completion"
    return "embeddings" if path in _EMBEDDING_PATHS else None


def _known(attributes: dict[str, str | int | float | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
