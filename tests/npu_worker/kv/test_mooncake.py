import ctypes.util
import importlib.util
import sys

import pytest

from engine_adapters.npu_worker.kv import SettingsError, TransferSettings
from tests.support.namespace import run_confined


def test_mooncake_moves_blocks_over_tcp():
    if importlib.util.find_spec("mooncake") is None:
        pytest.skip("needs the mooncake extra")
    if ctypes.util.find_library("ibverbs") is None:
        pytest.skip("Mooncake needs libibverbs (Debian: libibverbs1)")
    result = run_confined("tests.npu_worker.kv.mooncake_checks")
    assert (result.returncode, result.stdout.split()[-1:]) == (0, ["moved"]), result.stderr[-4000:]


def test_a_missing_mooncake_says_what_to_install(manager, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(SettingsError, match=r"libibverbs1.*the `mooncake` extra"):
        manager(settings=TransferSettings(transport="mooncake"))
