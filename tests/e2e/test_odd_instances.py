"""Nothing that one instance says of itself may stop the coordinator, or cost another instance its traffic."""

import re

from tests.support.client import COMPLETIONS, prose, request_body
from tests.support.serving import model_of
from tests.support.waiting import eventually


def rewrite(engine, route, change):
    """From now on the stand-in's answer on this route goes through `change`."""
    usual = engine._discovery
    engine._discovery = lambda path: change(usual(path)) if path == route else usual(path)
    return engine


def assert_all_is_well(coordinator, odd, sound):
    """The odd one's load has been read again since it joined, and both serve."""
    eventually(lambda: coordinator.server.process.poll() is not None or odd.probes.count("/metrics") > 3)
    assert coordinator.server.process.poll() is None, coordinator.log()[-1500:]
    coordinator.wait_serving(odd, sound)
    assert coordinator.post(COMPLETIONS, request_body(COMPLETIONS, sound.model, prose(50))).status == 200


def test_huge_numbers_in_an_engines_metrics_stop_nothing(serve, vllm):
    def inflated(page):
        page = re.sub(r'(block_size|num_gpu_blocks)="\d+"', rf'\1="{2**48}"', page)
        return re.sub(r"(?m) [\d.]+$", " 1e308", re.sub(r'tokens="\d+"', 'tokens="1e308"', page))

    odd, sound = rewrite(vllm(), "/metrics", inflated), vllm()
    coordinator = serve(odd, sound, wait=False)
    assert_all_is_well(coordinator, odd, sound)
    assert "which is ignored" in " ".join(coordinator.warnings(odd))


def test_more_cached_tokens_than_the_prompt_has_do_not_swamp_the_hit_rate(serve, vllm, model):
    engine = vllm()
    engine.caches[0].cached_tokens = lambda *_: 10**9
    coordinator = serve(engine)
    reply = coordinator.post(COMPLETIONS, request_body(COMPLETIONS, model, prose(50)))
    assert reply.reported == 10**9
    assert eventually(lambda: coordinator.metric("reported_cached_tokens_total")) == reply.usage["prompt_tokens"]


def test_the_coordinators_own_port_never_becomes_an_instance(serve, vllm, model):
    """Each request that was placed there would come back to be placed again."""
    engine = vllm()
    coordinator = serve(engine)
    itself = {"url": coordinator.url, "id": "itself", "kv_events": {"enabled": False}}
    serve(engine, models=[model_of(engine) | {"instances": [engine.config(), itself]}])
    report = eventually(lambda: (found := coordinator.sync("itself"))["error"] and found)
    assert report["state"] == "down" and "the coordinator's own port" in report["error"]


def test_a_huge_batch_of_events_is_applied_in_parts_between_other_work(serve, vllm):
    """Each round sends one batch, and a conductor that answers only before and after it shows no count in between."""
    engine, blocks = vllm(block_size=2, capacity_blocks=1 << 30), 100_000
    coordinator = serve(engine)

    def shows_a_part(first):
        numbers = list(range(first, first + blocks))
        fields = {"block_hashes": numbers, "parent_block_hash": None, "token_ids": numbers * 2, "block_size": 2}
        engine.publish(0, engine.event("BlockStored", fields))
        seen = set()

        def is_applied():
            seen.add(coordinator.sync(engine.id)["ranks"][0]["stream"]["blocks"].get("npu", 0))
            return first + blocks in seen

        eventually(is_applied, interval_seconds=0)
        return seen - {first, first + blocks}

    assert any(map(shows_a_part, range(0, 10 * blocks, blocks)))
