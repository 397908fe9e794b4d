"""A strict stand-in for llm_manager_python. It polls and answers from threads of its own, as MindIE does.

A request's output counts up from its last prompt token, so that a test can tell what to expect.
"""

import enum
import json
import threading
from pathlib import Path

import numpy as np

EOS = 2
MAX_POSITIONS = 4096
TOTAL_BLOCKS = 64

InferDataType = enum.Enum(
    "InferDataType",
    {
        "TYPE_BOOL": "bool",
        "TYPE_INT32": "int32",
        "TYPE_INT64": "int64",
        "TYPE_UINT64": "uint64",
        "TYPE_FP32": "float32",
    },
)
Operation = enum.Enum("Operation", "STOP RELEASE_KV")
StatusResponseType = enum.Enum("StatusResponseType", "CONTROL_SIGNAL_STATUS REQUEST_ENQUEUE_STATUS")

INPUT_TYPES = {
    **dict.fromkeys(["TEMPERATURE", "TOP_P", "REPETITION_PENALTY", "FREQUENCY_PENALTY", "PRESENCE_PENALTY"], "float32"),
    **dict.fromkeys(["DO_SAMPLE", "IGNORE_EOS", "LOGPROBS"], "bool"),
    **dict.fromkeys(["TOP_K", "TOP_LOGPROBS"], "int32"),
    "SEED": "uint64",
    "INPUT_IDS": "int64",
}

managers = []


class Status:
    def __init__(self, message=None):
        self._message = message

    def is_ok(self):
        return self._message is None

    def status_msg(self):
        return self._message or ""


class InferRequestId:
    def __init__(self, value):
        assert isinstance(value, str)
        self._value = value

    def string_value(self):
        return self._value


class InferTensor:
    def __init__(self, name, data_type, shape):
        assert isinstance(data_type, InferDataType) and all(type(size) is int for size in shape)
        self.name, self.data_type, self.shape, self.array = name, data_type, shape, None

    def set_buffer(self, buffer, need_release):
        assert buffer.ndim == 1 and 0 < buffer.size <= 4 << 20 and buffer.dtype == self.data_type.value
        assert need_release, "the copy would leak"
        self.array = buffer.reshape(self.shape).copy()


def tensor_to_numpy(tensor):
    assert tensor.array is not None, "the tensor was read after its callback returned"
    return tensor.array.copy()


class InferRequest:
    def __init__(self, request_id):
        self.id, self.inputs, self.max_output_len, self.produced = request_id.string_value(), {}, None, 0

    def set_max_output_len(self, length):
        assert type(length) is int and length > 0
        self.max_output_len = length
        return Status()

    def add_tensor(self, name, tensor):
        assert name == tensor.name and name not in self.inputs and tensor.array.dtype == INPUT_TYPES[name]
        assert tensor.shape[0] == 1 and (name == "INPUT_IDS" or tensor.shape == [1, 1])
        self.inputs[name] = tensor.array[0].tolist()


class LlmManager:
    def __init__(self, path, get_request, send_response, control_callback, status_callback, status_response_callback):
        self.config = json.loads(Path(path).read_text("utf-8-sig"))
        self._get_request, self._send_response, self._control = get_request, send_response, control_callback
        self._status, self._acknowledge = status_callback, status_response_callback
        self.received, self.running, self.stopped, self.faults = [], {}, [], []
        self.enqueues = self.obeys_limit = True
        self.tokens_per_step, self.refusal, self.fail_with = 1, None, None
        self._fetched, self._threads, self._lock, self._ended = [], [], threading.Lock(), threading.Event()
        managers.append(self)

    def init(self, model_instance_id, npu_device_ids):
        assert npu_device_ids == set(self.config["BackendConfig"]["npuDeviceIds"][model_instance_id])
        if 99 in npu_device_ids:
            return Status("device 99\ndoes not exist")
        self._threads = [threading.Thread(target=self._repeat, args=(job,)) for job in (self._poll, self._step)]
        for thread in self._threads:
            thread.start()
        return Status()

    def get_max_position_embeddings(self):
        assert self._threads
        return MAX_POSITIONS

    def shutdown(self):
        assert self._threads and not self._ended.is_set()
        self._ended.set()
        for thread in self._threads:
            thread.join()

    @property
    def is_shut_down(self):
        return self._ended.is_set() or not self._threads

    def _repeat(self, job):
        while not self._ended.wait(0.002):
            try:
                with self._lock:
                    job()
            except Exception as error:  # The real module would end the process.
                self.faults.append(error)

    def _poll(self):
        free = TOTAL_BLOCKS - len(self.running)
        statistics = {"total_npu_block_num": TOTAL_BLOCKS, "free_npu_block_num": free, "remain_blocks": free}
        statistics |= {"remain_prefill_slots": 7, "remain_prefill_tokens": 900, "slaves_status": {}}
        self._status(json.dumps(statistics | {"running_request_num": len(self.running)}))
        fetched = self._get_request()
        self.received += fetched
        self._fetched += fetched
        while self.enqueues and self._fetched:
            request = self._fetched.pop(0)
            assert request.id not in self.running and request.max_output_len and "INPUT_IDS" in request.inputs
            if self.refusal is None:
                self.running[request.id] = request
            status = Status(self.refusal)
            self._acknowledge(InferRequestId(request.id), status, StatusResponseType.REQUEST_ENQUEUE_STATUS)
        for request_id, operation in self._control():
            assert operation is Operation.STOP
            self.stopped.append(request_id.string_value())
            request = self.running.get(request_id.string_value())
            self._acknowledge(request_id, Status(None if request else "gone"), StatusResponseType.CONTROL_SIGNAL_STATUS)
            if request:
                self._respond(request, [], "2")

    def _step(self):
        for request in list(self.running.values()):
            tokens, code = [], self.fail_with or "0"
            while len(tokens) < self.tokens_per_step and code == "0":
                request.produced += 1
                tokens.append(request.inputs["INPUT_IDS"][-1] + request.produced)
                if tokens[-1] == EOS and not request.inputs["IGNORE_EOS"][0]:
                    code = "1"
                elif self.obeys_limit and request.produced == request.max_output_len:
                    code = "6"
            if tokens or code != "0":
                self._respond(request, tokens, code)

    def _respond(self, request, tokens, code):
        arrays = {"METRICS": np.array([[1, 0]], np.uint64)}
        if tokens:
            padded = np.array([[*tokens, -1]])
            arrays |= {"OUTPUT_IDS": padded, "IBIS_EOS_ATTR": np.array([[int(code), len(tokens)]])}
            arrays["OUTPUT_LOGPROBS"] = np.full(padded.shape, -0.5, np.float32)
            if top := request.inputs.get("TOP_LOGPROBS", [0])[0]:
                arrays["TOP_TOKEN_IDS"] = padded[..., None] + np.arange(top)
                arrays["TOP_LOGPROBS"] = np.zeros((*padded.shape, 1), np.float32) - 0.5 - np.arange(top, dtype="f")
        tensors = {name: InferTensor(name, InferDataType(a.dtype.name), list(a.shape)) for name, a in arrays.items()}
        for name, tensor in tensors.items():
            tensor.array = arrays[name]
        if code != "0":
            del self.running[request.id]
        self._send_response(InferRequestId(request.id), tensors, code != "0", code)
        for tensor in tensors.values():
            tensor.array = None
