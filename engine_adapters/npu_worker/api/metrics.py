"""Prometheus metrics under vLLM's names and labels, so that its dashboards and routers can read them."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine_adapters.npu_worker.dispatcher import Dispatcher

_LABELS = ["engine", "model_name"]


class WorkerCollector(Collector):
    """Collects the ranks' load and token counts for /metrics."""

    def __init__(self, dispatcher: Dispatcher, model_name: str) -> None:
        self._dispatcher = dispatcher
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        info, tallies = self._dispatcher.info, self._dispatcher.tallies
        stats = [rank.stats() for rank in self._dispatcher.ranks]
        gauges: dict[tuple[str, str], Iterable[float]] = {
            ("vllm:num_requests_running", "Requests in the batch."): (s.running for s in stats),
            ("vllm:num_requests_waiting", "Requests waiting for room or for KV."): (s.waiting for s in stats),
            ("vllm:kv_cache_usage_perc", "Share of blocks that requests hold, from 0 to 1."): (
                1 - s.free_blocks / info.num_blocks for s in stats
            ),
        }
        counters: dict[tuple[str, str], Iterable[float]] = {
            ("vllm:prefix_cache_queries", "Prompt tokens looked up."): (s.queried_tokens for s in stats),
            ("vllm:prefix_cache_hits", "Prompt tokens found cached."): (s.hit_tokens for s in stats),
            ("vllm:external_prefix_cache_hits", "Prompt tokens from a peer."): (s.received_tokens for s in stats),
            ("vllm:num_preemptions", "Requests that gave up their blocks."): (s.preemptions for s in stats),
            ("vllm:prompt_tokens", "Prompt tokens accepted."): (t.prompt_tokens for t in tallies),
            ("vllm:generation_tokens", "Tokens generated."): (t.output_tokens for t in tallies),
            ("npu_worker_failed_transfers", "KV transfers that failed."): (s.failed_transfers for s in stats),
        }
        for kind, table in (GaugeMetricFamily, gauges), (CounterMetricFamily, counters):
            for (name, meaning), values in table.items():
                family = kind(name, meaning, labels=_LABELS)
                for rank, value in enumerate(values):
                    family.add_metric([str(rank), self._model_name], value)
                yield family

        finished = CounterMetricFamily("vllm:request_success", "Requests ended.", labels=[*_LABELS, "finished_reason"])
        config = {
            "block_size": str(info.block_size),
            "enable_prefix_caching": "True",
            "kv_cache_size_tokens": str(info.num_blocks * info.block_size),
            "num_cpu_blocks": str(self._dispatcher.settings.host_blocks * len(stats)),
            "num_gpu_blocks": str(info.num_blocks * len(stats)),
        }
        meaning = "Cache settings. Blocks are summed over the ranks; tokens are one rank's."
        cache = GaugeMetricFamily("vllm:cache_config_info", meaning, labels=["engine", *config])
        for rank, tally in enumerate(tallies):
            cache.add_metric([str(rank), *config.values()], 1)
            for reason in ("stop", "length", "abort", "error"):
                finished.add_metric([str(rank), self._model_name, reason], tally.finished[reason])
        yield finished
        yield cache
