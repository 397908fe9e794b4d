import pytest

from coordinator.config.schema import InstanceConfig
from coordinator.doctor.evidence import Evidence, SliceTrial
from coordinator.doctor.slice_diagnosis import check_slices
from coordinator.fleet.resolve import resolve
from coordinator.fleet.token_check import TokenVerdict
from coordinator.ipc.front_end import Probed
from engine_adapters.discovery.facts import EngineFacts


def finding(sent_slice, sent_whole=None, **told):
    settings, facts = InstanceConfig(url="http://a"), EngineFacts(**told)
    trial = SliceTrial(0, 16, 400, sent_slice, sent_whole)
    return check_slices(Evidence(resolve(settings, facts, "m").instance, settings, facts, TokenVerdict(), [], trial))


@pytest.mark.parametrize(
    ("cached", "cause"), [(400, None), (384, None), (368, "slices_not_reused"), (0, "slices_not_reused")]
)
def test_all_but_the_last_block_of_a_slice_must_be_reused(cached, cause):
    found = finding(Probed(0), Probed(0, cached_tokens=cached))
    assert (found.cause, str(cached) in found.message) == (cause, True)


def test_a_refused_slice_is_told_in_the_engines_words():
    found = finding(Probed(0, "a answered 400: prompt must be a string"))
    assert (found.cause, "must be a string" in found.message) == ("slices_refused", True)


@pytest.mark.parametrize(
    ("told", "words"),
    [({"hybrid": True}, "sliding-window"), ({"engine": "sglang", "role": "prefill"}, "no decode peer")],
)
def test_an_instance_that_is_never_sliced_says_why_and_is_no_fault(told, words):
    found = finding(Probed(0), **told)
    assert (found.status, words in found.message) == ("ok", True)
