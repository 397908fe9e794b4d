"""`npu-worker --backend timed`, with the same flags, whose engines also serve as Dynamo workers.

As with Dynamo's own vLLM worker, a request goes from Dynamo's transport straight into the engine, with no HTTP between.
The HTTP port is there for the engine's metrics.
"""

import asyncio
import gc
import socket
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from typing import Any

import uvloop

from bench import namespace, peers
from coordinator.config.schema import LOOPBACK
from engine_adapters.npu_worker.api.app import ApiSettings, WorkerApp
from engine_adapters.npu_worker.api.server import worker_server
from engine_adapters.npu_worker.assembly import build_dispatcher, load_renderer
from engine_adapters.npu_worker.cli import build_parser, settings_from
from engine_adapters.npu_worker.dispatcher import Dispatcher
from engine_adapters.npu_worker.publisher import EventPublisher
from engine_adapters.npu_worker.request import Output, Request, Sampling


async def generate(dispatcher: Dispatcher, request: dict[str, Any], request_id: str) -> AsyncIterator[dict[str, Any]]:
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    sampling = Sampling(max_tokens=request["stop_conditions"]["max_tokens"])
    dispatcher.submit(Request(request_id, request["token_ids"], sampling), outputs.put_nowait)
    try:
        while (output := await outputs.get()).finish_reason is None:
            yield {"token_ids": output.token_ids}
        yield {"token_ids": output.token_ids, "finish_reason": output.finish_reason}
    finally:
        dispatcher.stop(request_id)


async def serve_engine(dispatcher: Dispatcher, flags: Namespace, index: int) -> None:
    from dynamo import llm
    from dynamo.runtime import DistributedRuntime

    events = EventPublisher(0, f"tcp://{LOOPBACK}:{flags.kv_events_port + index}", None, 0)
    dispatcher.on_events = lambda _, batch: events.publish(batch)
    await dispatcher.start()
    info, settings = dispatcher.info, dispatcher.settings

    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    relay = llm.KvEventPublisher(
        endpoint, kv_block_size=info.block_size, enable_local_indexer=True, zmq_endpoint=events.endpoint, zmq_topic=""
    )
    config = llm.ModelRuntimeConfig()
    config.context_length = info.max_model_len
    config.total_kv_blocks = info.num_blocks
    config.max_num_seqs = settings.max_num_seqs
    config.max_num_batched_tokens = settings.max_num_batched_tokens or 8192
    config.enable_local_indexer = config.kv_event_publishing_enabled = True
    await llm.register_model(
        llm.ModelInput.Tokens,
        llm.ModelType.Chat | llm.ModelType.Completions,
        endpoint,
        flags.model,
        flags.served_model_name[0],
        worker_type=llm.WorkerType.Aggregated,
        kv_cache_block_size=info.block_size,
        runtime_config=config,
        ignore_weights=True,
    )

    def handler(request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        return generate(dispatcher, request, context.id())

    http = worker_server(WorkerApp(dispatcher, [events], ApiSettings(flags.served_model_name)), graceful_seconds=0)
    gc.freeze()
    try:
        with socket.create_server((LOOPBACK, flags.port + index)) as listener:
            await asyncio.gather(endpoint.serve_endpoint(handler, graceful_shutdown=False), http.serve([listener]))
    finally:
        relay.shutdown()


async def serve(flags: Namespace) -> None:
    settings = settings_from(flags)
    renderer = load_renderer(settings)
    await asyncio.gather(
        *(serve_engine(build_dispatcher(settings, renderer), flags, index) for index in range(flags.instances))
    )


if __name__ == "__main__":
    namespace.require()
    sys.path.append(str(peers.site_packages("dynamo")))
    uvloop.run(serve(build_parser().parse_args()))
