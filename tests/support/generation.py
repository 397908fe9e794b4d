"""One inference request on a stand-in, from its checks to its last event."""

import asyncio
import json
import uuid

from aiohttp import web

from tests.support.exchange import Fault, Rejected
from tests.support.replies import DONE, REPLIES, sse

DEFAULT_MAX_TOKENS = 16


class Generation:
    def __init__(self, engine, request, received):
        self.engine = engine
        self.request = request
        self.received = received
        self.body = received.body
        self.route = engine.routes.get(received.path, "other")
        self.streamed = bool(self.body.get("stream"))
        self.request_id = received.headers.get("x-request-id") or uuid.uuid4().hex
        self.adapter = received.adapter = engine.adapter_of(self.route, self.body)
        self.salt = engine.salt_of(self.route, self.body)
        limits = [self.body.get(name) for name in ("max_completion_tokens", "max_tokens", "max_output_tokens")]
        limits.append((self.body.get("sampling_params") or {}).get("max_new_tokens"))
        self.max_tokens = next((limit for limit in limits if limit is not None), DEFAULT_MAX_TOKENS)
        self.fault = Fault()
        self._released = engine.released  # A release counts even if it comes before the hold is reached.
        self._stream = None

    async def run(self):
        try:
            return await self._run()
        except Rejected as refusal:
            if not (self.streamed and refusal.late):
                raise
            self.received.state, self.received.error = "rejected", str(refusal)
            await self._write([sse({"error": self.engine.error_fields(refusal.status, str(refusal))}), DONE])
            return self._stream
        except ConnectionError:
            return self._stream or web.Response()

    async def _run(self):
        engine, received = self.engine, self.received
        engine.check(self)
        received.rank = engine.choose_rank(self.route, received)
        if engine.half:
            engine.half.admit(self)
        self.fault = engine.take_fault(received.rank)
        if self.route != "other":
            received.prompt_ids = self._prompt_ids()
        if self.fault.hold_at == 0:
            await self._released.wait()
        if self.fault.status:
            raise Rejected(self.fault.status, "scripted failure", self.fault.late)
        if self.route == "other":
            return self._whole({"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [0.5]}]})
        if self.streamed:
            await self._write([])  # The status line goes out long before the first token.
        await self.prefill()
        if engine.half:
            await engine.half.transfer(self)
        return await self._decode()

    def _prompt_ids(self):
        earlier = []
        if previous := self.body.get("previous_response_id"):
            if previous not in self.engine.responses:
                raise Rejected(404, f"Response with id '{previous}' not found.")
            earlier = self.engine.responses[previous]
        body = {name: value for name, value in self.body.items() if name != "previous_response_id"}
        ids = earlier + self.engine.prompt_ids(self.route, body)
        if len(ids) + self.max_tokens > self.engine.max_model_len:
            raise Rejected(400, f"This model's maximum context length is {self.engine.max_model_len} tokens.")
        return ids

    async def prefill(self):
        engine, received = self.engine, self.received
        cached = engine.caches[received.rank].cached_tokens(received.prompt_ids, self.adapter, self.salt)
        received.cached_tokens = cached if engine.reads_cache(self.route, self.body) else 0
        await asyncio.sleep(engine.prefill_seconds * (1 - received.cached_tokens / len(received.prompt_ids)))
        engine.store(received.rank, received.prompt_ids, self.adapter, self.salt)

    async def _decode(self):
        engine, received, fault = self.engine, self.received, self.fault
        cached_tokens = received.cached_tokens if engine.reports_cached_tokens else None
        if cached_tokens == 0 and engine.omits_zero_cached(self.route):
            cached_tokens = None
        reply_id = self.request_id if engine.half else uuid.uuid4().hex
        reply_class = REPLIES[engine.kind][self.route]
        reply = reply_class(reply_id, self.body, len(received.prompt_ids), cached_tokens, engine.block_size)
        if (engine.kind, self.route) == ("vllm", "responses") and not engine.half:
            reply.id = self.body.get("request_id") or reply.id
        ids = list(received.prompt_ids)
        events = reply.opening()
        for count, (token, text) in enumerate(engine.language_model.tokens(received.prompt_ids)):
            if count and count == fault.hold_at:
                await self._released.wait()
            await engine._thawed.wait()
            if count in (fault.cut_at, fault.end_at, fault.error_at):
                return await self._break(count)
            if count == fault.recompute_at or (count == fault.eos_at and count >= self.body.get("min_tokens", 0)):
                reply.finish_reason, text = "stop", ""
                reply.stop_reason = "recomputed" if count == fault.recompute_at else None
            else:
                ids.append(token)
                reply.pieces.append(text)
                received.output_tokens += 1
                reply.finish_reason = "length" if count + 1 >= self.max_tokens else None
            if self.streamed:
                padding = [b":" + b"x" * fault.padding_bytes + b"\n\n"] if fault.padding_bytes else []
                await self._write(events + padding + reply.token(text))
                events = []
            if reply.finish_reason:
                break
            await asyncio.sleep(engine.token_seconds)
        engine.store(received.rank, ids[:-1], self.adapter, self.salt)
        if self.route == "responses":
            engine.responses[reply.id] = ids
        if not self.streamed:
            if fault.hold_end:
                await self._released.wait()
            return self._whole(reply.whole() | (engine.half.reply_fields(self, reply) if engine.half else {}))
        received.state = "finished"
        await self._write(reply.closing())
        return self._stream

    async def _break(self, count):
        if count == self.fault.error_at:
            raise Rejected(500, "EngineCore encountered an issue.", late=True)
        self.received.state = "cut"
        if count == self.fault.cut_at:
            await asyncio.sleep(0.05)  # A reset may discard what the peer has not yet read.
            self.request.transport.abort()
        return self._stream or web.Response()

    def _whole(self, document):
        self.received.state = "finished"
        self.received.sent += json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
        return web.Response(body=bytes(self.received.sent), content_type="application/json")

    async def _write(self, events):
        if self._stream is None:
            self._stream = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            await self._stream.prepare(self.request)
        for event in events:
            self.received.sent += event
            step = self.fault.segment_bytes or len(event)
            for start in range(0, len(event), step):
                await self._stream.write(event[start : start + step])
                if self.fault.segment_bytes:
                    await asyncio.sleep(0.0005)
