"""Whether an instance reuses slices: the start of a prompt, sent ahead as a one-token completion of ids."""

from coordinator.doctor.evidence import Evidence
from coordinator.doctor.findings import Finding

NO_SLICES = "short prompts wait behind long ones here"


def why_never_sliced(evidence: Evidence) -> str | None:
    """The reasons that need no trial, and that are no fault of the set-up."""
    instance = evidence.instance
    if not instance.generates_alone:
        return "this engine's prefill half refuses a request that names no decode peer"
    if instance.hybrid:
        return "a model with sliding-window or state-space layers may not keep the start of a prompt"
    return None


def check_slices(evidence: Evidence) -> Finding | None:
    if reason := why_never_sliced(evidence):
        return Finding("slices", "ok", f"not used, since {reason}")
    if (trial := evidence.slice_trial) is None:
        return None
    ranks = (trial.dp_rank,)
    if trial.sent_slice.error:
        message = f"a one-token completion of token ids failed, so {NO_SLICES}: {trial.sent_slice.error}"
        fix = (
            "let /v1/completions with a list of ids through any proxy in between, or set scheduler.slice_prefill: false"
        )
        return Finding("slices", "warning", message, "slices_refused", fix, ranks)
    if trial.sent_whole is None or (cached := trial.sent_whole.cached_tokens) is None:
        return None
    # With speculative decoding an engine computes the last block of every hit again.
    if cached >= trial.slice_tokens - trial.block_size:
        return Finding("slices", "ok", f"a prompt reused {cached} tokens of the {trial.slice_tokens} sent ahead")
    message = f"a prompt reused only {cached} of the {trial.slice_tokens} tokens sent ahead, so {NO_SLICES}"
    fix = (
        "a repeated prompt does hit, so either the model keeps state only where a prompt ends (sliding-window or "
        "state-space layers), or the cache is too full to keep a slice; slicing stops by itself where it is not reused"
    )
    return Finding("slices", "warning", message, "slices_not_reused", fix, ranks)
