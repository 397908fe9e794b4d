"""The library as its users get it: from a wheel, in an environment that knows nothing of the checkout."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.real_engines.client import new_text
from bench.real_engines.engines import BLOCK_SIZE
from bench.real_engines.fleet import Setup, require
from bench.real_engines.install import MODEL, Environment

CHECKOUT = Path(__file__).parents[2]
USER = Path(__file__).with_name("library_user.py")


def _install_wheel(folder: Path) -> Environment:
    # By way of the source distribution, so that nothing left in the checkout's build folder gets into the wheel.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", CHECKOUT]
    built = subprocess.run(build, capture_output=True, text=True)
    require(built.returncode == 0, f"the wheel was not built: {built.stdout[-1000:]}{built.stderr[-1000:]}")
    environment = Environment(folder / "environment")
    environment.pip_install("--no-compile", *folder.glob("dist/*.whl"))
    return environment


def check_library(setup: Setup) -> str:
    """`Router`, installed from the wheel, routes to the warm rank, and predicted cached tokens equal reported ones."""
    prompts = [new_text(5 * BLOCK_SIZE) for _ in range(2)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = _install_wheel(folder).python
        command = [python, "-I", shutil.copy(USER, folder), setup.engines[0].url, MODEL, *prompts]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    require(result.returncode == 0, f"the program failed: {result.stderr[-3000:]}")
    seen = json.loads(result.stdout)
    require(Path(seen["imported_from"]).is_relative_to(folder), f"it imported {seen['imported_from']}")
    for turn in seen["turns"]:
        require(turn["rank"] == turn["warm_rank"] and turn["reason"] == "cache_hit", f"not the warm rank: {turn}")
        require(turn["predicted"] == turn["reported"] >= 4 * BLOCK_SIZE, f"a wrong prediction: {turn}")
    hits = ", ".join(f"{turn['reported']} on rank {turn['rank']}" for turn in seen["turns"])
    return f"each request went to its warm rank, with predicted = reported: {hits}"
