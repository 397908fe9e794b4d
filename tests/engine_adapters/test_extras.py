import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from engine_adapters.extras import install_advice

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev"}))
def test_the_advice_installs_an_extras_requirements_into_this_python(extra):
    command = shlex.split(install_advice(extra).partition(": ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *EXTRAS[extra]]


def test_a_tree_that_is_not_installed_is_installed_from_the_clone(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", missing)
    assert install_advice("plot").endswith("pip install '.[plot]'")


def test_nothing_sends_people_to_an_index_for_this_package():
    patterns = ("README.md", "docs/*.md", "coordinator/**/*.py", "engine_adapters/**/*.py")
    lines = [line for pattern in patterns for path in ROOT.glob(pattern) for line in path.read_text().splitlines()]
    assert [line for line in lines if "kv-coordinator[" in line and "--no-index" not in line] == []
