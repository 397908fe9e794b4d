import contextlib

import pytest
from tokenizers import Tokenizer

from engine_adapters.npu_worker.backends.script import Script
from engine_adapters.npu_worker.core.cost import ZERO_COST
from engine_adapters.npu_worker.engine import Engine, Settings


@pytest.fixture(scope="session")
def tokenizer(smol_tokenizer):
    return Tokenizer.from_file(str(smol_tokenizer / "tokenizer.json"))


@pytest.fixture(scope="session")
def script(tokenizer):
    return Script(tokenizer)


@pytest.fixture
def start_engine(smol_tokenizer):
    """Starts engines that end with the test: timed ones that take no time, unless told otherwise."""
    defaults = {"model": str(smol_tokenizer), "backend": "timed", "cost": ZERO_COST, "block_size": 4, "num_blocks": 64}
    with contextlib.ExitStack() as stack:

        def start(on_output=None, on_events=None, **settings):
            return stack.enter_context(Engine(Settings(**defaults | settings), on_output, on_events))

        yield start
