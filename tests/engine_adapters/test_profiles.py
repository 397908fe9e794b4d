import pytest

from engine_adapters.engines import profile_of


@pytest.mark.parametrize(
    ("version", "pins_responses", "block_size"), [("0.32.0", False, 16), ("0.33.0", True, 16), ("0.34.0", True, 64)]
)
def test_vllm_changes_in_the_releases_that_its_source_shows(version, pins_responses, block_size):
    profile = profile_of("vllm", version)
    assert (profile.can_pin("responses"), profile.default_block_size) == (pins_responses, block_size)
