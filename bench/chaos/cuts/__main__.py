"""Runs the cuts by themselves. `python -m bench.chaos` runs them after its other faults."""

import sys
from pathlib import Path

import uvloop
from huggingface_hub import snapshot_download

from bench.chaos.cuts.sweep import cut_stand_in

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> int:
    smollm2 = snapshot_download(SMOLLM2, allow_patterns=["config.json", "generation_config.json", "*token*.json"])
    report = uvloop.run(cut_stand_in(Path(smollm2)))
    for failure in report.failures[:20]:
        print(failure)
    replies = report.replies
    print(f"cuts       right {replies['right']}, wrong {replies['wrong']}, lost {replies['lost']}")
    print(f"           streams continued {report.continued}")
    print("FAIL" if report.failures else "PASS")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
