import json
import math
import subprocess
import sys

import pytest
import yaml

from coordinator.demo.launch import free_ports
from tests.support.exchange import Fault
from tests.support.serving import model_of
from tests.support.waiting import eventually


def doctor(*flags):
    command = [sys.executable, "-m", "coordinator", "doctor", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def faults(report):
    """By instance, the causes that were named."""
    return {
        each["instance"]: {finding["cause"]: finding for finding in each["findings"] if finding["status"] != "ok"}
        for each in report["instances"]
    }


def test_a_sound_engine_passes_with_only_its_url(vllm):
    result = doctor("--engine", vllm(dp_size=2).url, "--strict")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    checks = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("  ok")]
    assert checks == ["engine", "tokenizer", "events", "block_size", "replay", "pinning", "hits", "slices"]


def test_each_fault_is_named_with_its_fix_and_no_other(vllm, sglang, dsv4_tokenizer, tmp_path):
    template = tmp_path / "other.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    closed = f"tcp://*:{free_ports()}"
    cases = [
        (sglang(dp_size=3), {}, {}, None, None),
        (vllm(events=False), {"kv_events": {"endpoint": closed}}, {}, "events_off", "--kv-events-config"),
        (vllm(), {"kv_events": {"endpoint": closed}}, {}, "wrong_port", "kv_events.endpoint"),
        (vllm(dp_size=4, reachable_ranks=[0, 1]), {}, {}, "ranks_unreachable", "kv_events.ranks"),
        (vllm(block_size=512), {"block_size": 128}, {}, "wrong_block_size", "block_size: 512"),
        (vllm(), {}, {"name": "words", "tokenizer": str(dsv4_tokenizer)}, "wrong_tokenizer", "--tokenizer"),
        (vllm(), {}, {"name": "chat", "chat_template": str(template)}, "different_chat_template", "--chat-template"),
        (vllm(prefix_caching=False), {}, {}, "prefix_caching_off", "--enable-prefix-caching"),
        (sglang(prefix_caching=False), {}, {}, "prefix_caching_off", "--disable-radix-cache"),
        (vllm(reports_cached_tokens=False), {}, {}, "cached_tokens_unreported", "--enable-prompt-tokens-details"),
        (sglang(reports_cached_tokens=False), {}, {}, "cached_tokens_unreported", "--enable-cache-report"),
        (vllm(dp_size=2, obeys_pins=False), {}, {}, "pinning_ignored", "X-data-parallel-rank"),
        (vllm(replay=False), {}, {}, "no_replay", "replay_endpoint"),
        (vllm(start=False), {}, {}, "unreachable", "url"),
    ]
    models = {}
    for engine, instance_settings, model_settings, _, _ in cases:
        model = model_of(engine, instances=[], **model_settings)
        models.setdefault(model["name"], model)["instances"].append(engine.config(**instance_settings))
    config = tmp_path / "fleet.yaml"
    config.write_text(yaml.safe_dump({"models": list(models.values())}))

    result = doctor("--config", config, "--json")

    assert result.returncode == 1, result.stderr
    found = faults(json.loads(result.stdout))
    assert [list(found[engine.id]) for engine, *_ in cases] == [[cause] if cause else [] for *_, cause, _ in cases]
    for engine, _, _, cause, fix in cases[1:]:
        assert fix in found[engine.id][cause]["fix"]
    assert found[cases[3][0].id]["ranks_unreachable"]["ranks"] == [2, 3]


@pytest.mark.parametrize("handoff", ["nixl", "ascend_layerwise", "bootstrap"])
def test_the_hand_off_of_a_running_fleet_is_tried(serve, vllm, sglang, handoff):
    make = sglang if handoff == "bootstrap" else vllm
    prefill, decode = make(role="prefill", handoff=handoff, dp_size=2), make(role="decode", handoff=handoff)
    result = doctor("--coordinator", serve(prefill, decode).admin_url)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{handoff} works with {decode.id}" in result.stdout


def test_a_half_with_no_partner_fails(serve, vllm):
    mixed, prefill = vllm(), vllm(role="prefill")
    coordinator = serve(mixed, models=[model_of(mixed, prefill)])
    found = faults(coordinator.admin.post("/doctor").json())
    assert (list(found[mixed.id]), list(found[prefill.id])) == ([], ["no_partner"])


def test_a_rank_that_is_out_of_service_is_not_taken_for_a_wrong_port(serve, vllm, model):
    engine = vllm(dp_size=2)
    health = {"breaker_failures": 1, "breaker_seconds": 600}
    coordinator = serve(engine, scheduler={"policy": "round_robin"}, health=health)
    engine.script(Fault(times=math.inf, rank=1, status=500))

    def is_out():
        coordinator.post("/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 1})
        return not coordinator.report(engine)["ranks"][1]["available"]

    eventually(is_out)
    engine.faults.clear()
    found = faults(coordinator.admin.post("/doctor").json())[engine.id]
    assert {cause: finding["ranks"] for cause, finding in found.items()} == {"unreachable": [1]}


@pytest.mark.parametrize("flags", [(), ("--coordinator", "http://127.0.0.1:{port}")])
def test_nothing_to_examine_is_one_line_and_status_2(flags):
    result = doctor(*(flag.format(port=free_ports()) for flag in flags))
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
