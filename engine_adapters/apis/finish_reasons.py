"""What the APIs with a `finish_reason` have in common."""

import re

from engine_adapters.apis.base import Api
from engine_adapters.apis.error_events import ABORTED_HINT, RECOMPUTED_HINT

_recomputed = re.compile(rb'"stop_reason"\s*:\s*"recomputed"').search
_aborted = re.compile(rb'"finish_reason"\s*:\s*(?:\{\s*"type"\s*:\s*)?"abort"').search
_refused = re.compile(rb'"status_code"\s*:\s*4\d\d').search


class FinishReasonApi(Api):
    """An API whose replies say by a finish reason that the engine gave the request up."""

    def is_recomputed(self, reply: bytes) -> bool:
        """vllm-ascend's decode instance does this when it runs out of blocks."""
        return RECOMPUTED_HINT in reply and _recomputed(reply) is not None

    def is_aborted(self, reply: bytes) -> bool:
        """On SIGTERM, vLLM by default ends its open completions and chats like this, as if they had succeeded.

        SGLang's /generate also refuses a bad request as an abort, with a 4xx in it. No other rank would do better.
        """
        return ABORTED_HINT in reply and _aborted(reply) is not None and _refused(reply) is None
