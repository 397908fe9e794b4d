"""How long a batch takes on the timed back end."""

from msgspec import Struct

from engine_adapters.npu_worker.core.batching import Batch


class CostModel(Struct, frozen=True):
    """A prompt takes `base + token * new + attention * new * (total + cached)` seconds, however it is chunked."""

    prefill_base_seconds: float = 0.02
    prefill_token_seconds: float = 1e-4
    prefill_attention_seconds: float = 1e-4 / 128_000
    decode_step_seconds: float = 0.02
    decode_sequence_seconds: float = 0.0
    """Added to a step for each sequence that decodes in it."""
    transfer_token_seconds: float = 2e-6
    """To move one token's KV from a peer, or to or from host memory."""
    prefill_step_seconds: float = 0.0
    """Paid once by a step in which anything prefills, so that small steps are wasteful."""
    decode_context_seconds: float = 0.0
    """Added to a step for each token that its decoding sequences attend to."""

    def batch_seconds(self, batch: Batch, block_size: int) -> float:
        seconds = len(batch.copies) * block_size * self.transfer_token_seconds
        if batch.decodes:
            seconds += self.decode_step_seconds + len(batch.decodes) * self.decode_sequence_seconds
            if self.decode_context_seconds:
                seconds += sum([len(sequence.tokens) for sequence in batch.decodes]) * self.decode_context_seconds
        if batch.prefills:
            seconds += self.prefill_step_seconds
        for _, start, end, first in batch.prefills:
            seconds += first * self.prefill_base_seconds
            seconds += (end - start) * (self.prefill_token_seconds + self.prefill_attention_seconds * (end + start))
        return seconds


ZERO_COST = CostModel(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
