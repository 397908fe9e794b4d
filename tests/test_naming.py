"""A reader can tell what a class is from its name and its docstring."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def public_classes(package):
    for file in sorted((ROOT / package).rglob("*.py")):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield str(file.relative_to(ROOT)), node


@pytest.mark.parametrize("package", ["coordinator", "engine_adapters"])
def test_every_public_class_has_a_docstring(package):
    assert [f"{file}: {node.name}" for file, node in public_classes(package) if not ast.get_docstring(node)] == []


def test_no_two_classes_of_the_coordinator_share_a_name():
    files = defaultdict(list)
    for file, node in public_classes("coordinator"):
        files[node.name].append(file)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
