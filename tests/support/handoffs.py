"""Each engine's half of a prefill/decode hand-off.

What a real engine refuses is refused, and so is what would make it hang or decode from the wrong cache. A lone half
waits until its caller leaves. `Received.transferred` says whether the two halves met.
"""

import asyncio
import itertools
import uuid
from collections import defaultdict
from urllib.parse import urlsplit

import aiohttp

from tests.support.exchange import Rejected


def _require(condition, message, status=400):
    if not condition:
        raise Rejected(status, message, late=status >= 500)


def _join(prefill, decode):
    same = (prefill.received.prompt_ids, prefill.salt) == (decode.received.prompt_ids, decode.salt)
    _require(same, "the two halves have different prompts", 500)
    prefill.received.transferred = decode.received.transferred = True


def _parameters(generation):
    return generation.body.get("kv_transfer_params") or {}


class Half:
    def __init__(self, engine):
        self.engine = engine
        self.prefills = engine.role == "prefill"

    def reply_fields(self, generation, reply):
        return {}


class Nixl(Half):
    """Prefill first; its reply names the blocks, which one decoder may then claim."""

    leases = {}  # noqa: RUF012 (the fabric between all stand-ins)
    more_fields = (("tp_size", 1), ("remote_blocks_expiry_time", 812.5), ("transfer_mode", "pull"))

    def admit(self, generation):
        parameters = _parameters(generation)
        _require(not parameters or generation.body.get("n", 1) == 1, "only one choice would claim its blocks")
        if self.prefills and parameters:
            _require(parameters.get("do_remote_decode") is True, "do_remote_decode must be true")
            _require(not parameters.get("do_remote_prefill"), "do_remote_prefill must be false")
            _require(not generation.streamed, "a streamed reply cannot carry kv_transfer_params")
            _require(generation.max_tokens == 1, "prefill must be asked for one token")

    async def transfer(self, generation):
        parameters = _parameters(generation)
        if self.prefills or not parameters:
            return
        issued, prefill = self.leases.pop(parameters.get("remote_request_id"), (None, None))
        _require(issued == parameters, "kv_transfer_params are unknown, altered or already claimed", 500)
        _join(prefill, generation)
        generation.received.cached_tokens = len(generation.received.prompt_ids) - 1

    def reply_fields(self, generation, reply):
        if not self.prefills or not _parameters(generation) or not self._keeps_blocks(reply):
            return {"kv_transfer_params": None}
        issued = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [[4, 5, 6]],
            "remote_engine_id": f"{self.engine.id}_dp{generation.received.rank}",
            "remote_request_id": f"{reply.id}-{uuid.uuid4().hex[:8]}",
            "remote_host": self.engine.host,
            "remote_port": self.engine.bootstrap_port,
            **dict(self.more_fields),
        }
        self.leases[issued["remote_request_id"]] = issued, generation
        return {"kv_transfer_params": issued}

    def _keeps_blocks(self, reply):
        return True


class AscendPull(Nixl):
    more_fields = (("remote_pcp_size", 1), ("last_token_id", 7), ("remote_multi_nodes_meta_mapping", {"0": {}}))

    def _keeps_blocks(self, reply):
        return reply.finish_reason == "length"


class Layerwise(Half):
    """Decode first; it calls the router back, which then calls prefill. `callbacks` holds (url, body, status)."""

    waiting = {}  # noqa: RUF012
    repeats = 1
    """How often each callback is sent; the real engine repeats it after a transport error."""
    _blocks = itertools.count()

    def __init__(self, engine):
        super().__init__(engine)
        self.callbacks = []

    def admit(self, generation):
        parameters = _parameters(generation)
        if not parameters:
            return
        _require("x-request-id" in generation.received.headers, "without X-Request-Id the halves cannot meet")
        if self.prefills:
            _require(not generation.streamed and generation.max_tokens == 1, "prefill must be asked for one token")
            _require(generation.route == "responses" or generation.body.get("min_tokens") == 1, "min_tokens must be 1")
        else:
            _require(parameters.get("do_remote_prefill") is True, "do_remote_prefill must be true")
            _require(urlsplit(parameters.get("metaserver", "")).hostname in ("127.0.0.1", "::1"), "bad metaserver")

    async def transfer(self, generation):
        parameters = _parameters(generation)
        if not parameters:
            return
        request_id = {
            "completions": f"cmpl-{generation.request_id}-0",
            "responses": f"{generation.body.get('request_id') or f'resp_{uuid.uuid4().hex}'}_0",
        }.get(generation.route, f"chatcmpl-{generation.request_id}")
        if self.prefills:
            offered, decode, pushed = self.waiting.get(request_id, (None, None, None))
            _require(offered == parameters and not pushed.is_set(), "no decoder waits for these blocks", 500)
            _join(generation, decode)
            pushed.set()
            return
        offer = {
            "request_id": request_id,
            "token_ids": [],
            "do_remote_prefill": False,
            "do_remote_decode": True,
            "remote_block_ids": [[next(self._blocks)]],
            "remote_block_size": self.engine.block_size,
            "remote_engine_id": self.engine.id,
            "remote_host": self.engine.host,
            "remote_port": self.engine.bootstrap_port,
            "remote_tp_size": 1,
            "remote_cached_tokens": 0,
        }
        _require(request_id not in self.waiting, f"request id {request_id} is in use")
        pushed = asyncio.Event()
        self.waiting[request_id] = offer, generation, pushed
        try:
            calls = [self._call_back(parameters["metaserver"], offer) for _ in range(self.repeats)]
            await asyncio.gather(pushed.wait(), *calls)
        finally:
            del self.waiting[request_id]

    async def _call_back(self, url, offer):
        try:
            async with aiohttp.ClientSession() as session, session.post(url, json=offer) as reply:
                self.callbacks.append((url, offer, reply.status))
        except aiohttp.ClientError:
            self.callbacks.append((url, offer, None))


class _Room:
    def __init__(self):
        self.halves = {}
        self.full = asyncio.Event()


class Bootstrap(Half):
    """Both at once; they meet in a room on the prefill instance's bootstrap port."""

    rooms = defaultdict(_Room)  # noqa: RUF012

    def admit(self, generation):
        host, port, room = self._address(generation)
        room = room if self.engine.takes_bootstrap(generation.route) else None
        _require(generation.body.get("n", 1) == 1, "all its choices would wait in one room")
        _require(isinstance(room, int), "Disaggregated request received without bootstrap room id")
        _require(0 <= room < 1 << 63, "bootstrap_room is out of range")
        if not self.prefills:
            return
        engine, received = self.engine, generation.received
        _require((host, port) == (engine.host, engine.bootstrap_port), "this is not my bootstrap address")
        _require(not received.pinned or received.rank == room % engine.dp_size, "the rank disagrees with the room")
        received.rank = room % engine.dp_size
        # Without DP attention, every rank takes itself for rank 0 in this check.
        is_named = "disagg_prefill_dp_rank" in generation.body or engine.release_number < (0, 5, 10)
        _require(is_named or received.rank == 0, "follow_bootstrap_room conflict", 500)
        generation.max_tokens = 1

    async def transfer(self, generation):
        room = self.rooms[self._address(generation)]
        _require(self.engine.role not in room.halves, "this room has been used", 500)
        room.halves[self.engine.role] = generation
        if len(room.halves) == 2:
            room.full.set()
        await room.full.wait()
        prefill, decode = room.halves["prefill"], room.halves["decode"]
        named = decode.body.get("disagg_prefill_dp_rank", prefill.received.rank)
        _require(named == prefill.received.rank, "disagg_prefill_dp_rank is not the rank that prefills", 500)
        _require(prefill.received.state in ("open", "finished"), "the prefill half is gone", 500)
        _join(prefill, decode)
        decode.received.cached_tokens = prefill.received.cached_tokens

    def _address(self, generation):
        host, port, room = (generation.body.get(f"bootstrap_{name}") for name in ("host", "port", "room"))
        return str(host).strip("[]"), port, room


HANDOFFS = {"nixl": Nixl, "ascend_pull": AscendPull, "ascend_layerwise": Layerwise, "bootstrap": Bootstrap}
