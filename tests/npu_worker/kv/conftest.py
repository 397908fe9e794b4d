from contextlib import ExitStack

import pytest

from engine_adapters.npu_worker.kv import KvManager
from tests.npu_worker.kv.pools import LAYOUT


@pytest.fixture
def manager():
    """Makes managers, and closes them after the test."""
    with ExitStack() as stack:

        def make(layout=LAYOUT, settings=None, secret="s3cret", **options):
            return stack.enter_context(KvManager(layout, settings, secret=secret, **options))

        yield make
