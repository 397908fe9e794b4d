"""What goes into the engine and what comes out."""

from typing import Any

from msgspec import Struct

from engine_adapters.npu_worker.core.sequence import FinishReason


class Sampling(Struct, frozen=True, kw_only=True):
    """How a request's tokens are chosen, and when it stops."""

    max_tokens: int | None = None
    """None: until the context is full."""
    min_tokens: int = 0
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1: no limit."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log probability."""


class Request(Struct, frozen=True):
    """A prompt to complete, as token ids."""

    id: str
    prompt_token_ids: list[int]
    sampling: Sampling = Sampling()
    rank: int | None = None
    """None: the rank with the fewest requests."""
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] | None = None


class Logprob(Struct, frozen=True):
    """The log probability of an output token, and of its likeliest alternatives."""

    logprob: float
    top: list[tuple[int, float]] = []
    """(token id, log probability), likeliest first."""


class Output(Struct):
    """What a request has produced since its previous output. The last one has a `finish_reason`."""

    token_ids: list[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    logprobs: list[Logprob] | None = None
    kv_transfer_params: dict[str, Any] | None = None
    error: str | None = None
    request_id: str = ""
    text: str = ""
    stop_reason: str | int | None = None
    error_status: int = 500
    """The HTTP status that goes with `error`."""

    @classmethod
    def refusal(cls, error: "WorkerError") -> "Output":
        return cls([], "error", error=str(error), error_status=error.status)

    def extend(self, later: "Output") -> None:
        self.token_ids += later.token_ids
        self.text += later.text
        self.cached_tokens = later.cached_tokens or self.cached_tokens
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        if later.finish_reason is not None:
            self.finish_reason, self.stop_reason, self.error = later.finish_reason, later.stop_reason, later.error
            self.kv_transfer_params, self.error_status = later.kv_transfer_params, later.error_status


class Quotas(Struct, frozen=True):
    """How much more work the engine could take now."""

    blocks: int
    """Device blocks that no request holds."""
    slots: int
    """Requests that could still join the batch."""
    tokens: int
    """Prompt tokens that the next batch could still take."""


class WorkerError(Exception):
    """The base of the engine's refusals, with a one-line message that is fit to show to a user."""

    status = 500


class SetupError(WorkerError):
    """The engine cannot start as configured."""


class InvalidRequest(WorkerError):
    """The request is malformed, or asks for something that the worker cannot do."""

    status = 400


class UnknownModel(WorkerError):
    """The request names a model that this worker does not serve."""

    status = 404


class DuplicateRequest(WorkerError):
    """A request with this id is still in flight."""

    status = 409


class QueueFull(WorkerError):
    """The rank has too many requests waiting."""

    status = 429


class EngineUnavailable(WorkerError):
    """The engine has not started, has been closed or has failed."""

    status = 503
