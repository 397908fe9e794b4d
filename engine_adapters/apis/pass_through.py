"""The routes that generate no text: embeddings, scores, transcriptions, tokenizing and stored responses."""

from engine_adapters.apis.base import Api
from engine_adapters.apis.fields import Body, batch_length


class PassThrough(Api):
    """Any request that is placed by load alone, and whose reply is passed on unread."""

    route = "other"
    path = ""
    generates = False

    def max_output_tokens(self, body: Body) -> int | None:
        return 0

    def sequences(self, body: Body) -> int:
        """Each input of an embedding is a prompt. A query with its documents is one."""
        return batch_length(body.get("input") or body.get("texts") or body.get("text")) or 1

    def samples_several(self, body: Body) -> bool:
        return False

    def can_split(self, body: Body) -> bool:
        return False
