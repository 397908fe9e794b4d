"""The flags that fix each fault that the doctor or a log line names, by engine."""

from typing import NamedTuple

from engine_adapters.profile import Engine


class Remedies(NamedTuple):
    events: str
    replay: str
    prefix_caching: str
    cached_tokens: str
    pinning: str
    handoff: str


_EVENTS = '"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"'
_ADD_REPLAY = 'add "replay_endpoint":"tcp://*:6667" to --kv-events-config'

REMEDIES: dict[Engine, Remedies] = {
    "vllm": Remedies(
        events=f"""start the engine with --kv-events-config '{{"enable_kv_cache_events":true,{_EVENTS}}}'""",
        replay=_ADD_REPLAY,
        prefix_caching="start the engine with --enable-prefix-caching",
        cached_tokens="start the engine with --enable-prompt-tokens-details",
        pinning="use vLLM 0.11.1 or later, or give each rank a port with --data-parallel-external-lb",
        handoff="start both engines with the same connector in --kv-transfer-config",
    ),
    "sglang": Remedies(
        events=f"start the engine with --kv-events-config '{{{_EVENTS}}}'",
        replay=_ADD_REPLAY,
        prefix_caching="start the engine without --disable-radix-cache",
        cached_tokens="start the engine with --enable-cache-report",
        pinning="use SGLang 0.5.10 or later; on prefill, keep --load-balance-method follow_bootstrap_room",
        handoff="set --disaggregation-mode on both, and let decode reach --disaggregation-bootstrap-port",
    ),
    "npu_worker": Remedies(
        events="start the worker with --kv-events-port, and without --no-kv-events",
        replay="start the worker with --kv-replay-batches above 0",
        prefix_caching="give the worker more blocks with --num-blocks",
        cached_tokens="use --backend torch, which reports them",
        pinning="check the worker's --dp-size",
        handoff="give both workers the same --handoff, transport and NPU_WORKER_TRANSFER_KEY",
    ),
}
