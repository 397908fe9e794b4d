"""/v1/models, which every engine serves."""

from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.fields import section, sections, text, whole
from engine_adapters.engines import ENGINES

ROUTE = "/v1/models"


def read_models(facts: EngineFacts, body: bytes) -> None:
    cards = [card for card in sections(section(body).get("data")) if text(card.get("id"))]
    bases = [card for card in cards if not card.get("parent")]
    if not bases:
        return
    owner = text(bases[0].get("owned_by"))
    facts.learn(
        ROUTE,
        engine=owner if owner in ENGINES else None,
        served_names=tuple(card["id"] for card in bases),
        adapters=tuple(card["id"] for card in cards if card.get("parent")),
        max_model_len=whole(bases[0].get("max_model_len")),
    )


def read_model_root(facts: EngineFacts, body: bytes) -> None:
    """The weakest hint of a tokenizer, so it is read last: the path or hub name from which the model came."""
    for card in sections(section(body).get("data")):
        if not card.get("parent"):
            facts.learn(ROUTE, tokenizer=text(card.get("root")) or text(card.get("id")))
