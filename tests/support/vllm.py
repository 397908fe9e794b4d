from aiohttp import web

from tests.support.engine import ROUTES, StandIn
from tests.support.exchange import Rejected

_CONNECTORS = {
    "nixl": "NixlConnector",
    "ascend_pull": "MooncakeConnectorV1",
    "ascend_layerwise": "MooncakeLayerwiseConnector",
}


class Vllm(StandIn):
    """vLLM, or vllm-ascend by its `handoff`. See StandIn for the options."""

    kind = "vllm"
    version = "0.35.0"
    dev_mode = False
    """VLLM_SERVER_DEV_MODE=1, which adds /server_info and /reset_prefix_cache."""
    routes = ROUTES
    default_handoff = "nixl"
    maps_since = (0, 24, 0)
    replay_topic_since = (0, 26, 0)

    def check(self, generation):
        body = generation.body
        if not isinstance(body.get("model"), str | None):
            raise Rejected(400, "model: Input should be a valid string")
        if body.get("model") not in (None, self.model, *self.adapters):
            raise Rejected(404, f"The model `{body['model']}` does not exist.")
        if body.get("stream_options") and not generation.streamed:
            raise Rejected(400, "Stream options can only be defined when `stream=True`.")
        if generation.max_tokens < 1:
            raise Rejected(400, f"max_tokens must be at least 1, got {generation.max_tokens}.")
        if body.get("min_tokens", 0) > generation.max_tokens:
            raise Rejected(400, f"min_tokens must be less than or equal to max_tokens={generation.max_tokens}.")
        if generation.route == "completions" and isinstance(body.get("logprobs"), dict | list):
            raise Rejected(400, "logprobs: Input should be a valid integer")

    def adapter_of(self, route, body):
        return body.get("model") if body.get("model") in self.adapters else None

    def salt_of(self, route, body):
        salt = body.get("cache_salt") if route != "messages" or self._has((0, 27, 0)) else None
        if isinstance(salt, str) and self._has((0, 30, 0)) and (len(salt) > 128 or set(salt) & set("@/\\\0")):
            raise Rejected(400, "Parameter 'cache_salt' must be at most 128 characters and must not contain '@', '/'")
        return salt

    def reads_cache(self, route, body):
        echoed = body.get("logprobs") if route == "completions" else body.get("top_logprobs", 0)
        return body.get("prompt_logprobs") is None and not (body.get("echo") and echoed is not None)

    def omits_zero_cached(self, route):
        return not self._has((0, 24, 0))

    def error_fields(self, status, message):
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
        return {"message": message, "type": kind, "param": None, "code": status}

    def error_body(self, status, message):
        return {"error": self.error_fields(status, message)}

    def stored_event(self, stored, group=0, kind="full_attention"):
        keys = [[stored.adapter] if stored.adapter else [] for _ in stored.hashes]
        if stored.salt and stored.parent is None:
            keys[0].append(stored.salt)
        fields = {
            "block_hashes": stored.hashes,
            "parent_block_hash": stored.parent,
            "token_ids": stored.tokens,
            "block_size": self.block_size,
            "lora_id": self.adapters.index(stored.adapter) + 1 if stored.adapter else None,
            "medium": "GPU",
        }
        later = [
            ((0, 14, 0), "lora_name", stored.adapter),
            ((0, 17, 0), "extra_keys", [key or None for key in keys]),
            ((0, 20, 0), "group_idx", group),
            ((0, 22, 0), "kv_cache_spec_kind", kind),
        ]
        return self.event("BlockStored", fields | {key: value for since, key, value in later if self._has(since)})

    def removed_event(self, hashes, group=0):
        grouped = {"group_idx": group} if self._has((0, 20, 0)) else {}
        return self.event("BlockRemoved", {"block_hashes": hashes, "medium": "GPU"} | grouped)

    def _has(self, release):
        return self.release_number >= release

    def _guards(self, path):
        return path.startswith("/v1")

    def _model_root(self):
        return self.tokenizer

    def _pin(self, route, received):
        header = received.headers.get("x-data-parallel-rank", "")
        obeyed = route != "other" and self._has((0, 33, 0) if route == "responses" else (0, 11, 1))
        return int(header) if obeyed and header.lstrip("-").isdigit() else None

    def _event_settings(self, rank=0):
        # Like a real engine's wildcard, `*` stands for the host of the url.
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://*:{self.events_port + rank}",
            "replay_endpoint": f"tcp://*:{self.replay_port + rank}" if self.replay else None,
            "buffer_steps": self.buffer_steps,
            "topic": "kv",
        }

    def _untold(self):
        settings = {"role": self.role, "handoff": self.handoff} if self.half else {}
        if not self._has((0, 31, 0)) or not self.events:
            # Also with events off, or the conventional ports would be tried, and they are not ours.
            ports = {"endpoint": self.events_port, "replay_endpoint": self.replay_port}
            settings["kv_events"] = {name: f"tcp://*:{port}" for name, port in ports.items()}
        return settings

    def _clear_caches(self, path):
        if path == "/reset_prefix_cache" and self.dev_mode:
            return web.json_response({"success": self._clear_if_idle()})
        return None

    def _discovery(self, path):
        if path == "/version":
            return {"version": self.version}
        if path == "/metrics":
            return self._metrics()
        if path == "/kv_event_sources" and self._has((0, 31, 0)):
            return {str(rank): self._event_settings(rank) for rank in range(self.dp_size if self.events else 0)}
        if path == "/server_info" and self.dev_mode:
            kv_role = "kv_producer" if self.role == "prefill" else "kv_consumer"
            config = {
                "model_config": {"model": self.tokenizer, "tokenizer": self.tokenizer, "served_model_name": self.model},
                "cache_config": {"block_size": self.block_size, "enable_prefix_caching": self.prefix_caching},
                "parallel_config": {"data_parallel_size": self.dp_size, "data_parallel_rank": 0},
                "kv_events_config": self._event_settings() if self.events else None,
                "kv_transfer_config": self.half and {"kv_connector": _CONNECTORS[self.handoff], "kv_role": kv_role},
            }
            return {"vllm_config": config}
        return None

    def _metrics(self):
        lines = [f"process_start_time_seconds {self.started_at}"]
        for rank in range(self.dp_size):
            labels = f'engine="{rank}",model_name="{self.model}"'
            lines += [
                f"vllm:num_requests_running{{{labels}}} {self.running(rank)}.0",
                f"vllm:num_requests_waiting{{{labels}}} 0.0",
                f"vllm:kv_cache_usage_perc{{{labels}}} 0.0",
                f'vllm:cache_config_info{{block_size="{self.block_size}",engine="{rank}",'
                f'enable_prefix_caching="{self.prefix_caching}",num_gpu_blocks="{self.capacity_blocks * self.dp_size}",'
                f'kv_cache_size_tokens="{self.capacity_blocks * self.block_size}"}} 1.0',
            ]
        return "\n".join(sorted(lines)) + "\n"
