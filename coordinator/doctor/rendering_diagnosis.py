"""What live traffic has shown of our renderings, which the doctor's own short prompts cannot."""

from collections.abc import Iterable

from coordinator.core.content import TEMPLATE, WrongRendering
from coordinator.doctor.findings import Finding

RECENT_SECONDS = 3600.0


def check_renderings(seen: Iterable[WrongRendering]) -> list[Finding]:
    findings = []
    for each in seen:
        if each.age_seconds > RECENT_SECONDS:
            continue
        which = "whatever their features" if each.feature == TEMPLATE else f"probably because of their {each.feature}"
        message = (
            f"our ids were not the engine's for {each.requests} live requests, {which}; in the latest, "
            f"{each.age_seconds:.0f} s ago, {each.evidence}. Such conversations are followed by their content"
        )
        fix = "check the model's chat_template and chat_template_kwargs, and the instance's version"
        findings.append(Finding("tokenizer", "warning", message, "wrong_rendering", fix))
    return findings
