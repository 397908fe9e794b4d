"""The conductor is killed or frozen under load: no request fails, and affinity returns."""

import signal

import pytest

from coordinator.demo.launch import Server, free_ports
from tests.support.client import COMPLETIONS, request_body
from tests.support.exchange import Fault
from tests.support.serving import Coordinator, model_of
from tests.support.traffic import CACHE_ALONE, Traffic
from tests.support.waiting import eventually

CONDUCTOR = "coordinator.conductor"


def warmed(coordinator, engine, rank, first_id=1):
    body = request_body(COMPLETIONS, engine.model, list(range(first_id, first_id + 321)), 1)
    engine.warm(rank, body["prompt"])
    coordinator.wait_hits(body, {(engine.id, rank): 320})
    return body


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_serve_replaces_its_conductor(serve, vllm, model, number):
    engine = vllm(dp_size=4)
    coordinator = serve(engine)
    body = warmed(coordinator, engine, 3)
    engine.script(Fault(hold_at=1))
    held = coordinator.open(COMPLETIONS, request_body(COMPLETIONS, model, "Hello", stream=True)).first_token()
    (old,) = coordinator.children(CONDUCTOR)
    log_start = len(coordinator.log())
    with Traffic(coordinator, engine) as traffic:
        traffic.wait_for(10)
        old.send_signal(number)
        traffic.wait_for(10)
        eventually(lambda: not old.is_running(), 60)
        coordinator.wait_hits(body, {(engine.id, 3): 320})
        traffic.wait_for(10)
    for index in (0, 1):
        linked = f"front-end-{index}: placing requests with conductor"
        eventually(lambda linked=linked: linked in coordinator.log()[log_start:])
    eventually(lambda: coordinator.post(COMPLETIONS, body).reason == "cache_hit")
    eventually(lambda: coordinator.in_flight(engine) == 1)  # The open stream was announced to the new one.
    engine.release()
    assert held.finish().error is None


def test_a_standby_takes_over_and_the_conductors_need_their_key(vllm, cleanup):
    engine = vllm(dp_size=4)
    ports = free_ports(), free_ports()
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    environment = {"KV_CONDUCTOR_API_KEY": "conductor-secret"}
    first, standby = (cleanup.enter_context(Server.module(CONDUCTOR, "--port", p, env=environment)) for p in ports)
    conductor = {"urls": urls, "api_key": "conductor-secret"}
    with Coordinator(models=[model_of(engine)], conductor=conductor, scheduler=CACHE_ALONE) as coordinator:
        assert not coordinator.wait_serving(engine).children(CONDUCTOR)
        engine.wait_subscribed(2)
        assert coordinator.admin.get(f"{urls[0]}/workers").status_code == 401
        body = warmed(coordinator, engine, 2)
        with Traffic(coordinator, engine) as traffic:
            for stopped, number in [(first, signal.SIGSTOP), (standby, signal.SIGKILL)]:
                traffic.wait_for(10)
                stopped.signal_group(number)
                traffic.wait_for(10)
                # Asked, not sent: a request placed by load in the meantime would warm a second rank.
                coordinator.wait_hits(body, {(engine.id, 2): 320})
                reply = coordinator.post(COMPLETIONS, body)
                assert (reply.reason, reply.rank) == ("cache_hit", (engine.id, 2))
                stopped.signal_group(signal.SIGCONT)
        eventually(lambda: coordinator.in_flight(engine) == 0)


def test_a_snapshot_outlasts_the_replay_buffer_but_never_gives_false_hits(vllm, tmp_path):
    kept, restarted = vllm(buffer_steps=2), vllm(buffer_steps=2)
    snapshot = tmp_path / "index"
    with Coordinator(models=[model_of(kept, restarted)], conductor={"snapshot_file": str(snapshot)}) as coordinator:
        coordinator.wait_serving(kept, restarted)
        old = {engine: warmed(coordinator, engine, 0, first_id) for engine, first_id in [(kept, 1), (restarted, 2)]}
        recent = [warmed(coordinator, engine, 0, 10 + n) for n, engine in enumerate([restarted, kept] * 3)][-1]

        (conductor,) = coordinator.children(CONDUCTOR)
        conductor.terminate()
        restarted.kill()
        restarted.start()
        for first_id in range(30, 34):  # Its sequence is back where it was, with other blocks.
            restarted.warm(0, list(range(first_id, first_id + 17)))
        eventually(lambda: not conductor.is_running())
        coordinator.wait_hits(old[kept], {(kept.id, 0): 320})
        coordinator.wait_serving(restarted)
        assert coordinator.hits(old[restarted]) == {}

        (conductor,) = coordinator.children(CONDUCTOR)
        conductor.suspend()
        damaged = bytearray(snapshot.read_bytes())
        damaged[len(damaged) // 2] ^= 1
        snapshot.write_bytes(damaged)
        conductor.kill()
        eventually(lambda: not conductor.is_running())
        coordinator.wait_hits(recent, {(kept.id, 0): 320})
        assert coordinator.hits(old[kept]) == {}
        assert [line for line in coordinator.log().splitlines() if "WARN" in line and "snapshot" in line]
