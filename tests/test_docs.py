import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = {
    "kv-coordinator": "coordinator",
    "kv-conductor": "coordinator.conductor",
    "npu-worker": "engine_adapters.npu_worker",
}
SOURCE_FOLDERS = ("coordinator", "engine_adapters", "bench", "tests", "deploy", "examples")
# Files that the reader is told to make, and one that comes with a model.
NOT_IN_THE_PROJECT = {
    "toy.py",
    "ask.py",
    "coordinator/scheduler/policies/fewest_sequences.py",
    "wheels",
    "encoding/encoding_dsv4.py",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def flags_of(*command):
    text = subprocess.run([sys.executable, "-m", *command, "--help"], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"--[\w-]+", text))


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@cache
def source_paths():
    """Every ending of every source file's or folder's path, since pages name them from various folders."""
    found = [path for top in SOURCE_FOLDERS for path in (ROOT / top, *(ROOT / top).rglob("*"))]
    return {
        "/".join(parts[start:])
        for path in found
        if (parts := path.relative_to(ROOT).parts)
        for start in range(len(parts))
    }


@each_page
def test_source_paths_and_benchmarks_exist(page):
    text = page.read_text()
    named = re.findall(rf"`((?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*|[\w/]+\.py|(?:\w+/)+)`", text)
    paths = {path.rstrip("/") for path in named} - NOT_IN_THE_PROJECT
    assert [path for path in paths if path not in source_paths() and not (ROOT / path).exists()] == []
    modules = {module.replace(".", "/") for module in re.findall(r"python -m (bench(?:\.\w+)+)", text)}
    assert [each for each in modules if not {f"{each}.py", f"{each}/__main__.py"} & source_paths()] == []


@each_page
def test_commands_use_only_flags_that_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for program, rest in re.findall(rf"^({'|'.join(MODULES)}) ([-a-z].*)", "\n".join(text.split("```")[1::2]), re.M):
        words = shlex.split(rest, comments=True)
        command = (MODULES[program], *words[: program == "kv-coordinator"])
        assert {word for word in words if word.startswith("--")} <= flags_of(*command), rest


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert [page.name for page in PAGES[1:] if page != index and f"({page.name})" not in index.read_text()] == []


@pytest.mark.parametrize("name", ["teams.md", "tenants.md", "prefill-decode.md", "deployment.md"])
def test_the_guides_config_files_load(name, tmp_path):
    examples = re.findall(
        r"```yaml\n((?:listen|models|conductor):.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL
    )
    assert examples
    for example in examples:
        (tmp_path / "fleet.yaml").write_text(example)
        load_config(tmp_path / "fleet.yaml", {variable: variable for variable in re.findall(r"\$\{(\w+)", example)})
