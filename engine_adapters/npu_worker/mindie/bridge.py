"""The five callbacks that MindIE calls from its own threads. They never block and never raise into native code."""

import asyncio
import contextlib
import importlib
import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from engine_adapters.npu_worker.mindie.tensors import OUTPUT_NAMES, TYPE_NAMES, input_arrays, read_output
from engine_adapters.npu_worker.request import InvalidRequest, Output, Request, SetupError

log = logging.getLogger(__name__)

# The second is where MindIE's own wheel puts the native module.
_MODULES = ("llm_manager_python", "llm_manager_python_api_demo.llm_manager_python")


class Statistics(Struct, frozen=True):
    """The figures of MindIE's status callback, any of which a release may leave out."""

    total_npu_block_num: int | None = None
    free_npu_block_num: int | None = None
    remain_blocks: int | None = None
    remain_prefill_slots: int | None = None
    remain_prefill_tokens: int | None = None
    running_request_num: int | None = None
    all_radix_match_num: int | None = None
    npu_radix_match_hit_num: int | None = None
    cumulative_preempt_count: int | None = None


class Listener(Protocol):
    """Receives MindIE's callbacks, on the event loop."""

    def on_acknowledgement(self, ticket: int, refusal: str | None) -> None: ...

    def on_output(self, ticket: int, output: Output, is_final: bool) -> None: ...

    def on_statistics(self, statistics: Statistics) -> None: ...


def load_module() -> Any:
    failures = []
    for name in _MODULES:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            failures.append(error)
    cause = next((error for error in failures if not isinstance(error, ModuleNotFoundError)), failures[0])
    raise SetupError(f"the mindie back end needs MindIE-LLM and CANN ({cause}): install them and source set_env.sh")


class Bridge:
    """Passes requests to MindIE's threads, and their callbacks to the event loop.

    MindIE knows a request by its ticket, which is never reused, so a late callback cannot reach a newer request.
    """

    def __init__(self, api: Any, listener: Listener) -> None:
        self._api = api
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._queued: dict[int, Any] = {}
        self._stops: set[int] = set()
        self._warned = False

    def new_manager(self, config_path: str) -> Any:
        callbacks = (self._get_request, self._send_response, self._control, self._status, self._status_response)
        return self._api.LlmManager(config_path, *callbacks)

    def submit(self, ticket: int, request: Request) -> None:
        api = self._api
        native = api.InferRequest(api.InferRequestId(str(ticket)))
        status = native.set_max_output_len(request.sampling.max_tokens)
        if not status.is_ok():
            raise InvalidRequest(f"MindIE refused max_tokens: {status.status_msg()}")
        for name, array in input_arrays(request).items():
            tensor = api.InferTensor(name, getattr(api.InferDataType, TYPE_NAMES[array.dtype.name]), [1, len(array)])
            # The module copies the array, and frees its copy with the tensor only if this says so.
            tensor.set_buffer(array, True)
            native.add_tensor(name, tensor)
        with self._lock:
            self._queued[ticket] = native

    def stop(self, ticket: int) -> None:
        with self._lock:
            if self._queued.pop(ticket, None) is None:
                self._stops.add(ticket)

    def _get_request(self) -> list[Any]:
        with self._lock:
            queued, self._queued = self._queued, {}
        return list(queued.values())

    def _control(self) -> list[tuple[Any, Any]]:
        with self._lock:
            stops, self._stops = self._stops, set()
        return [(self._api.InferRequestId(str(ticket)), self._api.Operation.STOP) for ticket in stops]

    def _send_response(self, request_id: Any, tensors: Any, is_final: bool, finish_code: str) -> None:
        try:
            # The tensors are valid only during this call.
            arrays = {name: self._api.tensor_to_numpy(each) for name, each in tensors.items() if name in OUTPUT_NAMES}
            output = read_output(arrays, is_final, finish_code)
        except Exception as error:
            output = Output([], "error", error=f"MindIE's response could not be read: {error!r}")
        self._post_for(request_id, self._listener.on_output, output, is_final)

    def _status(self, text: str) -> None:
        try:
            self._post(self._listener.on_statistics, msgspec.json.decode(text, type=Statistics, strict=False))
        except msgspec.DecodeError as error:
            if not self._warned:
                log.warning("MindIE's statistics could not be read: %s", error)
            self._warned = True

    def _status_response(self, request_id: Any, status: Any, kind: Any) -> None:
        # A stop needs no answer: if the request goes on, its next output brings another.
        if kind == self._api.StatusResponseType.REQUEST_ENQUEUE_STATUS:
            refusal = None if status.is_ok() else status.status_msg()
            self._post_for(request_id, self._listener.on_acknowledgement, refusal)

    def _post_for(self, request_id: Any, handler: Callable[..., None], *arguments: object) -> None:
        if (text := request_id.string_value()).isdecimal():
            self._post(handler, int(text), *arguments)

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(handler, *arguments)
