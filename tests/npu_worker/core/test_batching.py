import itertools
import json
import random

import pytest

from engine_adapters.npu_worker.core.batching import BatchScheduler
from engine_adapters.npu_worker.core.blocks import BlockManager
from engine_adapters.npu_worker.core.cost import CostModel
from engine_adapters.npu_worker.core.events import DEVICE, HOST, BlockRemoved, BlockStored
from engine_adapters.npu_worker.core.sequence import Sequence
from tests.npu_worker.mirror import Mirror, assert_nothing_held


def run(scheduler, *sequences, tokens=None):
    for sequence in sequences:
        scheduler.add(sequence)
    batches, tokens = [], tokens or itertools.repeat(0)
    while batch := scheduler.schedule():
        scheduler.complete(batch, tokens)
        batches.append(batch)
    return batches


def hit(scheduler, tokens, salt=None):
    sequence = Sequence(0, list(tokens), salt=salt)
    run(scheduler, sequence)
    return sequence.cached_tokens


def test_hits_equal_those_of_a_recorded_vllm(vectors):
    def fresh():
        return [BatchScheduler(BlockManager(47, 32)) for _ in range(2)]  # vLLM keeps one of its 48 blocks back.

    ranks, ours, theirs = fresh(), [], []
    for line in map(json.loads, (vectors / "vllm_live.jsonl").read_text().splitlines()):
        if line["kind"] == "reset":
            ranks = fresh()
        elif line["kind"] == "request":
            output = line["output_token_ids"]
            sequence = Sequence(0, line["prompt_token_ids"], len(output), line["body"].get("cache_salt"))
            run(ranks[line["rank"]], sequence, tokens=iter(output))
            ours.append(sequence.cached_tokens)
            theirs.append(line["cached_tokens"])
    assert len(ours) == 49
    assert ours == theirs


def test_only_whole_blocks_hit_and_never_the_last_token():
    scheduler = BatchScheduler(BlockManager(16, 4))
    assert [hit(scheduler, range(count)) for count in (12, 12, 13, 7, 4)] == [0, 8, 12, 4, 0]


def test_a_salt_is_a_cache_of_its_own():
    scheduler = BatchScheduler(BlockManager(16, 4))
    assert [hit(scheduler, range(9), salt) for salt in (None, "a", "b", "a", None)] == [0, 0, 0, 8, 8]
    assert [event.extra_keys for event in scheduler.blocks.take_events()] == [None, [["a"], None], [["b"], None]]


def test_the_tail_of_the_least_recently_used_prompt_goes_first():
    scheduler = BatchScheduler(BlockManager(7, 4))
    first, second = range(100, 113), range(200, 213)
    for prompt in (first, second, first):
        hit(scheduler, prompt)
    hit(scheduler, range(300, 305))
    assert hit(scheduler, first) == 12
    assert hit(scheduler, second) == 8


def test_evicted_blocks_hit_from_host_memory():
    scheduler = BatchScheduler(BlockManager(4, 4, host_blocks=8))
    hit(scheduler, range(13))
    hit(scheduler, range(100, 116))
    media = [(type(event), event.medium) for event in scheduler.blocks.take_events()]
    assert media == [(BlockStored, DEVICE), *[(BlockStored, HOST)] * 3, (BlockRemoved, DEVICE), (BlockStored, DEVICE)]
    assert hit(scheduler, range(13)) == 12


def test_a_burst_shares_its_prefill_within_one_batch():
    sequences = [Sequence(index, [*range(16), index]) for index in range(3)]
    assert len(run(BatchScheduler(BlockManager(16, 4)), *sequences)) == 1
    assert [sequence.cached_tokens for sequence in sequences] == [0, 16, 16]


def test_a_long_prompt_is_chunked_and_does_not_stop_a_stream():
    stream, long = Sequence(0, [1], max_tokens=10), Sequence(1, list(range(30)))
    batches = run(BatchScheduler(BlockManager(16, 4), max_batch_tokens=8), stream, long)
    chunks = [(chunk.start, chunk.end) for batch in batches for chunk in batch.prefills if chunk.sequence is long]
    assert chunks == [(0, 7), (7, 14), (14, 21), (21, 28), (28, 30)]
    assert all(batch.decodes == [stream] for batch in batches[1:])


def test_serial_prefill_takes_one_prompt_at_a_time_in_order():
    sequences = [Sequence(index, [index] * length) for index, length in enumerate((12, 2, 3))]
    batches = run(BatchScheduler(BlockManager(16, 4), max_batch_tokens=8, serial_prefill=True), *sequences)
    assert [[chunk.sequence.id for chunk in batch.prefills] for batch in batches] == [[0], [0], [1], [2]]


def test_a_long_prompt_shares_steps_only_while_there_are_others():
    scheduler = BatchScheduler(BlockManager(16, 4), max_batch_tokens=8, long_prefill_tokens=3)
    batches = run(scheduler, Sequence(0, [0] * 22), Sequence(1, [1] * 5))
    sizes = [[(chunk.sequence.id, chunk.end - chunk.start) for chunk in batch.prefills] for batch in batches]
    assert sizes == [[(0, 3), (1, 3)], [(0, 3), (1, 2)], [(0, 8)], [(0, 8)]]


def test_a_step_costs_its_fixed_time_once_and_its_streams_context():
    cost = CostModel(0, 0, 0, 0, prefill_step_seconds=100, decode_context_seconds=1)
    scheduler = BatchScheduler(BlockManager(16, 4))
    scheduler.add(Sequence(0, [0] * 6, 2))
    scheduler.add(Sequence(1, [1] * 9, 2))
    prompts = scheduler.schedule()
    assert cost.batch_seconds(prompts, 4) == 100
    scheduler.complete(prompts, [0, 0])
    assert cost.batch_seconds(scheduler.schedule(), 4) == 7 + 10


@pytest.mark.parametrize("batch_tokens", [7, 64, 1000])
def test_a_prompt_costs_the_same_however_it_is_chunked(batch_tokens):
    scheduler = BatchScheduler(BlockManager(64, 4), max_batch_tokens=batch_tokens)
    hit(scheduler, range(40))
    cost = CostModel(prefill_base_seconds=3, prefill_token_seconds=0.5, prefill_attention_seconds=0.01)
    seconds = sum(cost.batch_seconds(batch, 4) for batch in run(scheduler, Sequence(1, list(range(140)))))
    assert seconds == pytest.approx(3 + 100 * 0.5 + 0.01 * 100 * (140 + 40))


def test_output_stops_where_it_would_outgrow_the_cache():
    sequence = Sequence(0, [1] * 5, max_tokens=100)
    run(BatchScheduler(BlockManager(2, 4)), sequence)
    assert (sequence.output_tokens, sequence.finish_reason) == (4, "length")


class Machine:
    """Memory in which a token's KV is everything that it depends on, so any wrong block shows when it is read."""

    def __init__(self, size):
        self.size = size
        self.device, self.host = {}, {}

    def write(self, sequence, blocks, start, end):
        for position in range(start, end):
            block = self.device.setdefault(blocks[position // self.size], {})
            block[position % self.size] = (sequence.salt, *sequence.tokens[: position + 1])

    def execute(self, batch):
        for to_host, device, host in batch.copies:
            if to_host:
                self.host[host] = dict(self.device[device])
            else:
                self.device[device] = dict(self.host[host])
        parts = [(each, len(each.tokens) - 1, len(each.tokens)) for each in batch.decodes]
        parts += [chunk[:3] for chunk in batch.prefills]
        for sequence, start, end in parts:
            self.write(sequence, sequence.blocks, start, end)
        for sequence, _, end in parts:
            for position in range(end):
                found = self.device[sequence.blocks[position // self.size]][position % self.size]
                assert found == (sequence.salt, *sequence.tokens[: position + 1])
        return sum(end - start for _, start, end in parts)

    def contents(self, pool, memory):
        return {memory[block][self.size - 1] for block in pool.by_hash.values()}


def random_history(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4])
    blocks = BlockManager(rng.randint(6, 16), size, host_blocks=rng.choice([0, 3, 24]))
    scheduler = BatchScheduler(blocks, rng.randint(2, 8), rng.choice([3, 8, 64]), serial_prefill=rng.random() < 0.2)
    machine, mirror = Machine(size), Mirror()
    sequences, receiving, lent, swaps = [], [], [], 0

    def abort_sometimes():
        if sequences and rng.random() < 0.08:
            scheduler.abort(rng.choice(sequences[-8:]))

    for step in range(5000):
        if step < 80 and rng.random() < 0.5:
            known = rng.choice(sequences).tokens[: rng.randint(0, 4 * size)] if sequences else []
            prompt = known + rng.choices(range(2), k=rng.randint(1, 2 * size))
            sequence = Sequence(step, prompt, rng.randint(1, 5 * size), rng.choice([None, None, "salt"]))
            sequence.remote_prefill, sequence.keep_blocks = rng.random() < 0.2, rng.random() < 0.2
            scheduler.add(sequence)
            sequences.append(sequence)
        abort_sometimes()
        if receiving and rng.random() < 0.4:
            sequence, complete = receiving.pop(rng.randrange(len(receiving))), rng.random() < 0.5
            if complete:
                machine.write(sequence, sequence.blocks, sequence.computed_tokens, len(sequence.tokens))
            else:
                machine.device.update({block: {} for block in sequence.blocks[sequence.computed_tokens // size :]})
            scheduler.received(sequence, complete)
        if lent and rng.random() < 0.4:
            blocks.free(lent.pop(rng.randrange(len(lent))))

        batch = scheduler.schedule()
        assert machine.execute(batch) <= scheduler.max_batch_tokens
        assert len(scheduler.running) + len(scheduler.receiving) <= scheduler.max_sequences
        receiving += batch.receivers
        swaps += any(sequence.swapped_blocks for sequence in scheduler.waiting)
        abort_sometimes()
        advanced = scheduler.complete(batch, rng.choices(range(2), k=len(batch.sampled())))
        lent += [sequence for sequence in advanced if sequence.finish_reason and sequence.keep_blocks]

        mirror.apply(blocks.take_events())
        assert mirror.prefixes(DEVICE) == machine.contents(blocks.device, machine.device)
        assert mirror.prefixes(HOST) == machine.contents(blocks.host, machine.host)
        if step >= 80 and not (batch or receiving or lent):
            break
    assert all(sequence.finish_reason for sequence in sequences)
    assert_nothing_held(scheduler)
    return scheduler.preemptions, swaps


def test_kv_stays_right_nothing_leaks_and_events_rebuild_the_cache():
    preemptions, swaps = map(sum, zip(*map(random_history, range(250)), strict=True))
    assert preemptions > 500 and swaps > 500
