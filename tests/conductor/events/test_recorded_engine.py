import base64
import json

from coordinator.conductor.index.index import Index
from coordinator.core.blocks import block_hashes
from coordinator.core.fleet import EventSource, Instance, Rank
from coordinator.core.placement import PlacementRequest, PromptKeys
from engine_adapters.events import decode_batch


def test_the_index_predicts_every_cached_token_count_of_a_real_vllm(vectors):
    meta, *lines = map(json.loads, (vectors / "vllm_live.jsonl").read_text().splitlines())
    size = meta["block_size"]
    ranks = tuple(Rank(n, n, EventSource("tcp://unused:1")) for n in range(2))
    index = Index()
    index.set_fleet([Instance(id="e", url="", model="smol", ranks=ranks, block_size=size, version="0.32.0")])
    predicted, reported = [], []
    for now, line in enumerate(lines):
        if line["kind"] == "zmq":
            index.apply(("e", line["rank"]), decode_batch(base64.b64decode(line["frames"][-1])).events, now)
        elif line["kind"] == "request":
            ids = line["prompt_token_ids"]
            keys = PromptKeys("", size, len(ids), block_hashes(ids, size))
            steps = index.match(PlacementRequest("smol", len(ids), salt=line["body"].get("cache_salt")), keys).device
            blocks = next((n for n, mask in steps if mask >> index.slot(("e", line["rank"])) & 1), 0)
            predicted.append(min(blocks, (len(ids) - 1) // size) * size)
            reported.append(line["cached_tokens"])
    assert len(reported) == 49
    assert predicted == reported
