"""npu-worker, our own engine. It serves vLLM's discovery routes and metrics, and one route of its own."""

from typing import get_args

from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.fields import number, section, text, whole
from engine_adapters.engines.base import Remedies, Replies
from engine_adapters.engines.vllm import Vllm
from engine_adapters.profile import EngineProfile, HandoffKind, Role, Route, Version

_INFO = "/worker_info"
_ROUTES: frozenset[Route] = frozenset({"completions", "chat", "generate"})


class NpuWorker(Vllm):
    """The adapter for npu-worker, which renders prompts as the newest vLLM does, whatever its own version."""

    name = "npu_worker"
    discovery_routes = (*Vllm.discovery_routes, _INFO)
    dialects = Vllm.dialects[-1:]
    remedies = Remedies(
        events="start the worker with --kv-events-port, and without --no-kv-events",
        replay="start the worker with --kv-replay-batches above 0",
        prefix_caching="give the worker more blocks with --num-blocks",
        cached_tokens="use --backend torch, which reports them",
        pinning="check the worker's --dp-size",
        handoff="give both workers the same --handoff, transport and NPU_WORKER_TRANSFER_KEY",
    )

    def profile(self, release: Version) -> EngineProfile:
        return EngineProfile(
            _ROUTES | {"other"},
            header_pinned=_ROUTES,
            default_block_size=128,
            overlaps_slices=True,
            # Its other routes only tokenize.
            salted=_ROUTES | {"other"},
            split=_ROUTES,
        )

    def read_facts(self, facts: EngineFacts, replies: Replies) -> None:
        info = section(replies.get(_INFO))
        facts.learn(
            _INFO,
            role=info["role"] if info.get("role") in get_args(Role) else None,
            handoff=info["handoff"] if info.get("handoff") in get_args(HandoffKind) else None,
            group=text(info.get("group")),
            tokenizer=text(info.get("tokenizer")),
            max_running=whole(info.get("max_running")),
            started=number(info.get("started")),
        )
        super().read_facts(facts, replies)


ADAPTER = NpuWorker()
