import struct
from array import array

import numpy as np
import pytest

from coordinator.core.blocks import block_hashes
from coordinator.tokenizer.prompt import Prompt


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda ids: np.array(ids, ">u4"), lambda ids: array("q", ids)])
def test_motors_values(form):
    assert block_hashes(form([1, 2, 3, 4, 5, 6]), 4) == struct.pack("<Q", 14643705804678351452)
    assert block_hashes(form([5, 6, 5, 6]), 2) == struct.pack("<Q", 6688820035109214136) * 2
    assert block_hashes(form(range(128)), 128) == struct.pack("<Q", 9509643624113304476)
    assert block_hashes(form([1]), 2) == b""


@pytest.mark.parametrize("ids", [[-1], [1 << 32], [1.5], ["1"], [None], np.array([-1]), np.array([1 << 32])])
def test_ids_out_of_range_are_refused(ids):
    with pytest.raises(ValueError, match="token ids"):
        block_hashes(ids, 1)


def test_a_long_prompt_of_ids_is_hashed_in_stretches():
    pauses = []
    assert Prompt.from_ids(range(50_000)).hashes(3, lambda: pauses.append(1)) == block_hashes(range(50_000), 3)
    assert len(pauses) == 4
