"""Compares our token ids with those of an installed vLLM or SGLang, on seeded random requests.

    python -m bench.renderers vllm 0.32.0 --python ENV/bin/python --templates FOLDER [--record]

FOLDER holds published chat templates (*.jinja), such as `trl/chat_templates` of the `trl` wheel. Each chat is also
put to the engine's /tokenize as the coordinator would put it. With --record, digests of the engine's ids go to
tests/vectors/rendered.json, against which the tests compare.
"""

import argparse
import hashlib
import json
import os
import subprocess
import tempfile
from collections import Counter
from datetime import date
from pathlib import Path
from typing import Any

from bench.renderers.models import GPT_OSS, OWN_TEMPLATES, renderer_for, vocabulary_file, write_folder
from bench.renderers.requests import requests
from engine_adapters.chat.dialects import dialect_name, dialect_of
from engine_adapters.chat.errors import RenderError
from engine_adapters.chat.probes import tokenize_body, trait_requests, traits_label
from engine_adapters.chat.renderer import ChatRenderer

RECORDED = Path(__file__).parents[2] / "tests" / "vectors" / "rendered.json"
RECORDED_REQUESTS = 150
REFUSED = "-"


def digest(ids: object) -> str:
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:5] if isinstance(ids, list) else REFUSED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("version")
    parser.add_argument("--python", required=True, help="the interpreter of the engine's environment")
    parser.add_argument("--path", default="", help="its PYTHONPATH: for a shim, or the source of another release")
    parser.add_argument("--templates", type=Path)
    parser.add_argument("--requests", type=int, default=300, help="under each template that prints all it is given")
    parser.add_argument("--requests-each", type=int, default=30, help="under each published template")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a file for the engine's answers; if it exists, they are reused")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()

    published = (
        {path.stem: path.read_text() for path in sorted(args.templates.glob("*.jinja"))} if args.templates else {}
    )
    templates = OWN_TEMPLATES | {GPT_OSS: published.get("gptoss", OWN_TEMPLATES["system-first"])} | published
    renderers = {name: renderer_for(name, template) for name, template in templates.items()}
    cases = {
        name: requests(args.requests_each, args.seed + at) if name in published else requests(args.requests, args.seed)
        for at, name in enumerate(templates)
    }
    dialect = dialect_name(args.engine, args.version, reasoning_parser=True)
    if args.keep and args.keep.exists():
        answers = json.loads(args.keep.read_bytes())
    else:
        answers = _ask(args, templates, renderers, cases, dialect)
        if args.keep:
            args.keep.write_text(json.dumps(answers))

    totals: Counter[str] = Counter()
    for name, renderer in renderers.items():
        totals += _compare(name, renderer, cases[name], answers[name], dialect)
    print(f"{args.engine} {args.version}, {len(published)} published templates: {dict(sorted(totals.items()))}")
    if args.record:
        _record(args, answers)
    return int(totals["ours differ"] > 0)


def _ask(
    args: argparse.Namespace,
    templates: dict[str, str],
    renderers: dict[str, ChatRenderer],
    cases: dict[str, list[Any]],
    dialect: str,
) -> Any:
    """For each model: the answers to its cases, then to their /tokenize questions, then to the trait requests."""
    with tempfile.TemporaryDirectory() as work:
        jobs = {}
        for name, template in templates.items():
            write_folder(folder := Path(work, name), name, template, renderers[name])
            labelled = f"{dialect}#{_own_label(renderers[name], dialect)}"
            questions = [tokenize_body(route, body, labelled) for route, body in cases[name]]
            questions += [tokenize_body("chat", body, dialect) for body in trait_requests("m").values()]
            asked = cases[name] + [("tokenize", question or {}) for question in questions]
            jobs[name] = {"folder": str(folder), "gpt_oss": name == GPT_OSS, "requests": asked}
        Path(work, "jobs").write_text(json.dumps(jobs))
        Path(work, "o200k_base.tiktoken").write_bytes(vocabulary_file())
        environment = {"PYTHONPATH": args.path, "HF_HUB_OFFLINE": "1", "SGLANG_USE_CPU_ENGINE": "1"}
        environment |= {"TIKTOKEN_ENCODINGS_BASE": work, "PYTHONWARNINGS": "ignore"}
        script = Path(__file__).with_name(f"in_{args.engine}.py")
        command = [args.python, "-P", script, Path(work, "jobs"), Path(work, "answers")]
        subprocess.run(command, env=os.environ | environment, check=True)
        return json.loads(Path(work, "answers").read_bytes())


def _own_label(renderer: ChatRenderer, dialect: str) -> str:
    """The label that the engine's answers to the trait requests should give, which `_compare` checks."""
    traits = renderer.traits(dialect_of(dialect))
    found = {"merged": not traits.inline_system, "low": traits.least_effort == "low"}
    found |= {"reasoning": traits.reads_reasoning, "references": traits.shows_references}
    return "".join(f"+{name}" for name, holds in found.items() if holds)


def _compare(name: str, renderer: ChatRenderer, cases: list[Any], answers: list[Any], dialect: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    probed = [ids if isinstance(ids, list) else None for ids in answers[2 * len(cases) :]]
    label = traits_label(dict(zip(trait_requests("m"), probed, strict=True)), dialect)
    for at, (route, body) in enumerate(cases):
        theirs, tokenized = answers[at], answers[len(cases) + at]
        if not isinstance(theirs, list):
            counts["refused by the engine"] += 1
            continue
        try:
            ours: Any = renderer.encode(route, body, dialect)[0]
        except RenderError as error:
            ours = str(error)
        own_label = _own_label(renderer, dialect)
        if tokenize_body(route, body, f"{dialect}#{label}") != tokenize_body(route, body, f"{dialect}#{own_label}"):
            tokenized = f"the template was probed as {label!r}, but is {own_label!r}"
        for source, ids in (("ours", ours), ("tokenized", tokenized)):
            outcome = f"{source} {'equal' if ids == theirs else 'differ'}"
            counts[outcome] += 1
            if ids != theirs:
                print(f"{name} {route} #{at}: {outcome}: {_difference(renderer, ids, theirs)}")
    return counts


def _difference(renderer: ChatRenderer, ids: Any, theirs: list[int]) -> str:
    if not isinstance(ids, list):
        return " ".join(str(ids).split())
    at = next((at for at, pair in enumerate(zip(ids, theirs, strict=False)) if pair[0] != pair[1]), len(theirs))
    got, expected = (renderer.decode(one[max(at - 30, 0) : at + 50], False) for one in (ids, theirs))
    return f"{got!r}, but the engine has {expected!r}"


def _record(args: argparse.Namespace, answers: dict[str, list[Any]]) -> None:
    """Only under our own templates, so that the tests need no copy of the published ones."""
    recorded = json.loads(RECORDED.read_bytes()) if RECORDED.exists() else {}
    digests = {name: list(map(digest, answers[name][:RECORDED_REQUESTS])) for name in (*OWN_TEMPLATES, GPT_OSS)}
    harmony_routes = dialect_of(dialect_name(args.engine, args.version)).harmony_routes
    for at, (route, _) in enumerate(requests(RECORDED_REQUESTS)):
        digests[GPT_OSS][at] = digests[GPT_OSS][at] if route in harmony_routes else REFUSED
    release = {"seed": args.seed, "date": date.today().isoformat()}
    recorded[f"{args.engine} {args.version}"] = release | {name: " ".join(found) for name, found in digests.items()}
    RECORDED.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    raise SystemExit(main())
