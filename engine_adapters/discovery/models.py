"""/v1/models, which every engine serves."""

from bisect import bisect_right
from itertools import accumulate

from engine_adapters.discovery.facts import EngineFacts
from engine_adapters.discovery.fields import section, sections, text, whole
from engine_adapters.engines import ENGINES

ROUTE = "/v1/models"
MAX_NAMES_CHARS = 1 << 20
"""Of all its models' and adapters' names. They travel to every process with each change of the fleet."""


def read_models(facts: EngineFacts, body: bytes) -> None:
    cards = [card for card in sections(section(body).get("data")) if text(card.get("id"))]
    cards.sort(key=lambda card: bool(card.get("parent")))
    if (fitting := bisect_right(list(accumulate(len(card["id"]) for card in cards)), MAX_NAMES_CHARS)) < len(cards):
        facts.warnings.append(f"it lists {len(cards)} models and adapters; only the first {fitting} are known")
        del cards[fitting:]
    bases = [card for card in cards if not card.get("parent")]
    if not bases:
        return
    owner = text(bases[0].get("owned_by"))
    if owner == "kv-coordinator":
        facts.warnings.append("it is a coordinator, not an engine; if it lists this one too, requests will loop")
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
