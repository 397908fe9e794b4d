import msgspec
import pytest
import zmq

from engine_adapters.npu_worker.core.events import DEVICE, HOST, Event
from tests.npu_worker.driving import Worker
from tests.npu_worker.mirror import Mirror
from tests.support.waiting import eventually

decode = msgspec.msgpack.Decoder(tuple[float, list[Event], int]).decode


@pytest.fixture
def connect():
    context = zmq.Context()
    sockets = []

    def connect(kind, endpoint):
        sockets.append(context.socket(kind))
        sockets[-1].setsockopt(zmq.RCVTIMEO, 30_000)
        sockets[-1].connect(endpoint)
        return sockets[-1]

    yield connect
    context.destroy(linger=0)


def replay(dealer, start):
    dealer.send_multipart([b"", start.to_bytes(8)])
    frames = iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""])
    return {int.from_bytes(number): payload for _, _, number, payload in frames}


def test_a_ranks_events_predict_its_hits_in_both_tiers(smol_tokenizer, connect):
    with Worker.timed(smol_tokenizer, "--dp-size", 2, "--num-blocks", 8, "--host-blocks", 6) as worker:

        def cached_tokens(prompt):
            reply = worker.complete(prompt=prompt, max_tokens=1, cache_salt="s", headers={"x-data-parallel-rank": "1"})
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        sources = worker.http.get("/kv_event_sources").json()
        dealer = connect(zmq.DEALER, sources["1"]["replay_endpoint"])
        mirror, applied, host_hits = Mirror(), 0, 0
        for first in (100, 200, 100, 300, 400, 200, 300, 300, 100):
            prompt = list(range(first, first + 21))
            device, host = mirror.prefixes(DEVICE), mirror.prefixes(HOST)
            blocks = [("s", *prompt[:end]) for end in range(4, 25, 4)]
            known = next(index for index, block in enumerate(blocks) if block not in device | host)
            host_hits += len(set(blocks[:known]) - device)
            assert cached_tokens(prompt) == 4 * known
            for number, payload in replay(dealer, applied).items():
                _, events, rank = decode(payload)
                assert (number, rank) == (applied, 1)
                mirror.apply(events)
                applied += 1
        assert host_hits > 3
        assert replay(connect(zmq.DEALER, sources["0"]["replay_endpoint"]), 0) == {}


def test_live_batches_equal_replayed_ones_and_the_buffer_is_bounded(smol_tokenizer, connect):
    with Worker.timed(smol_tokenizer, "--kv-replay-batches", 2) as worker:
        source = worker.http.get("/kv_event_sources").json()["0"]
        subscriber, dealer = connect(zmq.SUB, source["endpoint"]), connect(zmq.DEALER, source["replay_endpoint"])
        subscriber.subscribe(b"")
        eventually(lambda: worker.complete("/reset_prefix_cache") and subscriber.poll(50))
        for token in (1, 2, 3):
            worker.complete(prompt=[token] * 5, max_tokens=1)
        dealer.send_multipart([b"", b"not a sequence number"])
        replayed, live = replay(dealer, 0), {}
        while max(replayed) not in live:
            _, number, payload = subscriber.recv_multipart()
            live[int.from_bytes(number)] = payload
        assert list(replayed.items()) == list(live.items())[-2:]
        assert replay(dealer, 2**64 - 1) == {}
