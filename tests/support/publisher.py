"""One rank's event socket and replay socket."""

import asyncio
import collections
import time

import msgspec
import zmq
import zmq.asyncio

END_OF_REPLAY = b"\xff" * 8


class Publisher:
    """Lives on the stand-ins' loop. Set `lose` to keep that many coming batches off the live socket."""

    def __init__(self, rank, endpoint, replay_endpoint, *, buffer_steps, topic_in_replay):
        self.rank = rank
        self.lose = 0
        self.subscribers = 0
        self.buffer = collections.deque(maxlen=buffer_steps)
        self._sequence = 0
        self._topic = [b"kv"] if topic_in_replay else []
        self._sockets = []
        # To a subscriber XPUB is PUB; it also lets a test wait until someone is listening.
        self._live = self._socket(zmq.XPUB, endpoint)
        self._live.set(zmq.XPUB_VERBOSER, 1)
        self._tasks = [asyncio.create_task(self._count_subscribers())]
        if replay_endpoint:
            self._tasks.append(asyncio.create_task(self._replay(self._socket(zmq.ROUTER, replay_endpoint))))

    def _socket(self, kind, endpoint):
        socket = zmq.asyncio.Context.instance().socket(kind)
        self._sockets.append(socket)
        socket.linger = 0
        socket.sndhwm = 100_000
        socket.ipv6 = "[" in endpoint
        for _ in range(200):  # ZMQ frees the port of a closed socket a little later.
            try:
                socket.bind(endpoint)
                return socket
            except zmq.ZMQError:
                time.sleep(0.01)
        raise OSError(f"cannot bind {endpoint}")

    def publish(self, events):
        self.publish_payload(msgspec.msgpack.encode([time.time(), events, self.rank]))

    def publish_payload(self, payload):
        sequence = self._sequence.to_bytes(8, "big")
        self._sequence += 1
        self.buffer.append((sequence, payload))
        if self.lose:
            self.lose -= 1
        else:
            self._live.send_multipart([b"kv", sequence, payload])

    async def _count_subscribers(self):
        while True:
            self.subscribers += 1 if (await self._live.recv())[0] else -1

    async def _replay(self, socket):
        while True:
            peer, *frames = await socket.recv_multipart()
            if len(frames) != 2:
                continue
            for sequence, payload in list(self.buffer):
                if sequence >= frames[1]:
                    await socket.send_multipart([peer, b"", *self._topic, sequence, payload])
            await socket.send_multipart([peer, b"", *[b"" for _ in self._topic], END_OF_REPLAY, b""])

    def close(self):
        for task in self._tasks:
            task.cancel()
        for socket in self._sockets:
            socket.close()
