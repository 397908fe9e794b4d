"""Ways to drive a worker: as a process over HTTP, and as a pair of engines through either hand-off."""

import json
import queue

import httpx
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from coordinator.demo.launch import free_ports, local_url, start_worker
from engine_adapters.npu_worker.engine import Output

WAIT_SECONDS = 120
FOR_PULL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None, "remote_port": None}
FOR_PUSH = {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": "unused below the HTTP layer"}


class Worker:
    def __init__(self, model, *flags):
        self.port = free_ports()
        self.url = local_url(self.port)
        self.server = start_worker(self.port, "--model", model, "--served-model-name", "m", *flags)
        self.http = httpx.Client(base_url=self.url, timeout=WAIT_SECONDS, trust_env=False)

    @classmethod
    def timed(cls, model, *flags):
        return cls(model, "--backend", "timed", "--zero-cost", "--block-size", 4, "--num-blocks", 64, *flags)

    def post(self, path="/v1/completions", headers=None, **body):
        return self.http.post(path, json=body, headers=headers)

    def complete(self, path="/v1/completions", headers=None, **body):
        reply = self.post(path, headers, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, path="/v1/completions", **body):
        *events, done = self.post(path, stream=True, **body).text.split("\n\n")[:-1]
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def idle(self):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(self.metric(f"vllm:{name}") for name in names)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.server.stop()


class Outputs:
    """A callback that keeps what it is given."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def __call__(self, output):
        self._queue.put(output)

    def next(self):
        return self._queue.get(timeout=WAIT_SECONDS)

    def whole(self):
        total = Output([])
        while total.finish_reason is None:
            total.extend(self.next())
        return total


def together(engine, requests):
    engine.hold(len(requests))
    outputs = [Outputs() for _ in requests]
    for request, own in zip(requests, outputs, strict=True):
        engine.submit(request, own)
    return [own.whole() for own in outputs]


def prefill_leg(request, params):
    return replace(request, sampling=replace(request.sampling, max_tokens=1), kv_transfer_params=params)


def by_pull(prefill, decode, request):
    params = prefill.generate(prefill_leg(request, FOR_PULL)).kv_transfer_params
    return decode.generate(replace(request, kv_transfer_params=params))


def by_push(prefill, decode, request):
    outputs = Outputs()
    decode.submit(replace(request, kv_transfer_params=FOR_PUSH), outputs)
    prefill.generate(prefill_leg(request, outputs.next().kv_transfer_params))
    return outputs.whole()


def rank_of(engine):
    return engine._dispatcher.ranks[0]
