import itertools
import json

from aiohttp import web

from tests.support.engine import ROUTES, StandIn
from tests.support.exchange import Rejected


def _signed(block):
    return block if block is None or block < 1 << 63 else block - (1 << 64)


class Sglang(StandIn):
    """SGLang with DP attention. See StandIn for the options."""

    kind = "sglang"
    version = "0.5.21"
    routes = ROUTES | {"/generate": "generate"}
    default_handoff = "bootstrap"
    maps_since = (0, 5, 20)
    replay_topic_since = (0, 5, 22)

    def check(self, generation):
        if generation.max_tokens < 1:
            raise Rejected(400, "max_tokens must be positive")

    def adapter_of(self, route, body):
        """An adapter's bare name in "model" is taken for a name of the base model."""
        by_suffix = str(body.get("model")).partition(":")[2] if route not in ("responses", "generate") else None
        return by_suffix or (body.get("lora_path") if route not in ("responses", "messages") else None)

    def salt_of(self, route, body):
        if route == "messages":
            return body.get("cache_salt") if self._has((1, 0, 0)) else None
        if self._has((0, 5, 18)):
            return body.get("cache_salt")
        salt = None if route == "generate" else body.get("cache_salt")
        return (salt or "") + (body.get("extra_key") or "") or None

    def reads_cache(self, route, body):
        if route == "generate":
            return not (body.get("return_logprob") and body.get("logprob_start_len") == 0)
        return not (route == "completions" and body.get("echo") and body.get("logprobs"))

    def omits_zero_cached(self, route):
        return route == "messages" or not self._has((0, 5, 22))

    def takes_bootstrap(self, route):
        return self._has({"responses": (0, 5, 20), "messages": (0, 5, 22)}.get(route, (0, 0, 0)))

    def error_fields(self, status, message):
        kind = "BadRequestError" if status < 500 else "InternalServerError"
        return {"object": "error", "message": message, "type": kind, "param": None, "code": status}

    error_body = error_fields

    def stored_event(self, stored):
        pairs = list(itertools.pairwise([*stored.tokens, stored.next_token]))
        fields = {
            "block_hashes": [_signed(block) for block in stored.hashes],
            "parent_block_hash": _signed(stored.parent),
            "token_ids": pairs if self.token_pairs else stored.tokens,
            "block_size": self.block_size,
            "lora_id": None,
            "medium": "GPU",
        }
        if stored.salt and self._has((0, 5, 18)):
            fields["cache_salt"] = stored.salt if self._has((0, 5, 20)) else {"cache_salt": stored.salt}
        if stored.adapter and self._has((0, 5, 22)):
            fields["lora_name"] = stored.adapter
        return self.event("BlockStored", fields)

    def removed_event(self, hashes):
        return self.event("BlockRemoved", {"block_hashes": [_signed(block) for block in hashes], "medium": "GPU"})

    def _has(self, release):
        return self.release_number >= release

    def _boot(self):
        super()._boot()
        self.prefix_caching &= self.role != "decode"
        for publisher in self.publishers.values():
            publisher.publish([self.event("AllBlocksCleared", {})])

    def _guards(self, path):
        return not path.startswith(("/health", "/metrics"))

    def _model_root(self):
        return self.model

    def _pin(self, route, received):
        if route == "responses" and not self._has((0, 5, 20)):
            return None
        if self._has((0, 5, 10)):
            header = received.headers.get("x-data-parallel-rank") if route != "generate" else None
            pin = received.body.get("routed_dp_rank") if header is None else header
        else:
            obeyed = route == "generate" or (self._has((0, 5, 7)) and route in ("completions", "chat"))
            pin = received.body.get("data_parallel_rank") if obeyed else None
        try:
            return None if pin is None else int(pin)
        except (TypeError, ValueError) as error:
            raise Rejected(400, f"Invalid data-parallel rank: {pin}") from error

    def _untold(self):
        # With events off the conventional ports might be tried, and they are not ours.
        return {} if self.events else {"kv_events": {"endpoint": f"tcp://*:{self.events_port}"}}

    def _clear_caches(self, path):
        if path != "/flush_cache":
            return None
        if self._clear_if_idle():
            return web.Response(text="Cache flushed.\n")
        return web.Response(text="Flush cache failed.\n", status=400)

    def _discovery(self, path):
        if path == "/ready" and self._has((0, 5, 20)):
            return ""
        if path == "/get_server_info" or (path == "/server_info" and self._has((0, 5, 7))):
            return self._server_info()
        if path in ("/model_info", "/get_model_info"):
            return {"model_path": self.tokenizer, "tokenizer_path": self.tokenizer, "is_generation": True}
        if path == "/v1/loads" and self._has((0, 5, 9)):
            ranks = range(self.dp_size)
            return {
                "loads": [{"dp_rank": n, "num_running_reqs": self.running(n), "num_waiting_reqs": 0} for n in ranks]
            }
        return None

    def _server_info(self):
        settings = {"publisher": "zmq", "endpoint": f"tcp://*:{self.events_port}", "topic": "kv"}
        if self.replay:
            settings["replay_endpoint"] = f"tcp://*:{self.replay_port}"
        info = {
            "version": self.version,
            "model_path": self.tokenizer,
            "tokenizer_path": self.tokenizer,
            "served_model_name": self.model,
            "page_size": self.block_size,
            "dp_size": self.dp_size,
            "enable_dp_attention": self.dp_size > 1,
            "max_total_num_tokens": self.capacity_blocks * self.block_size,
            "disable_radix_cache": not self.prefix_caching,
            "enable_cache_report": self.reports_cached_tokens,
            "reasoning_parser": None,
            "tool_call_parser": None,
            "kv_events_config": json.dumps(settings) if self.events else None,
            "disaggregation_mode": "null" if self.role == "mixed" else self.role,
            "disaggregation_bootstrap_port": self.bootstrap_port,
            "load_balance_method": "follow_bootstrap_room" if self.role == "prefill" else "round_robin",
        }
        if self._has((0, 5, 13)):
            described = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": self.events_port}
            described |= {"topic": "kv", "block_size": self.block_size, "dp_size": self.dp_size}
            if self._has((1, 0, 0)):
                described["replay_endpoint_port_base"] = self.replay_port if self.replay else None
            info["kv_events"] = described if self.events else None
        return info
