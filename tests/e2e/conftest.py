"""Starting `serve` costs seconds, so most tests share one, and put their engines behind it by reloading the config."""

import contextlib
import ssl
from types import SimpleNamespace

import pytest
import trustme

from tests.support.serving import Coordinator, model_of
from tests.support.sglang import Sglang
from tests.support.vllm import Vllm
from tests.support.waiting import eventually


@pytest.fixture
def model():
    """The same name in every test, so that the front ends keep its tokenizer loaded."""
    return "model"


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


def _factory(kind, cleanup, default_tokenizer, model):
    def make(tokenizer=default_tokenizer, start=True, **options):
        engine = kind(tokenizer, **{"model": model} | options)
        cleanup.callback(engine.kill)
        return engine.start() if start else engine

    return make


@pytest.fixture
def vllm(cleanup, smol_tokenizer, model):
    return _factory(Vllm, cleanup, smol_tokenizer, model)


@pytest.fixture
def sglang(cleanup, smol_tokenizer, model):
    return _factory(Sglang, cleanup, smol_tokenizer, model)


@pytest.fixture(scope="session")
def shared_coordinator():
    """Two front ends, so that every test also crosses between them."""
    with Coordinator(listen={"processes": 2}, models=[{"name": "model"}]) as coordinator:
        yield coordinator


@pytest.fixture
def serve(shared_coordinator, cleanup):
    """serve(*engines, **sections) puts them behind the shared coordinator. No test may leak load or log a traceback."""
    coordinator = shared_coordinator
    log_start = len(coordinator.log())

    coordinator.zero_counters()
    models = []

    def configure(*engines, wait=True, **sections):
        sections.setdefault("models", [model_of(*engines)])
        models[:] = sections["models"]
        coordinator.reload(**sections)
        return coordinator.wait_serving(*engines) if wait else coordinator

    yield configure
    coordinator.leave_all()
    try:
        eventually(lambda: coordinator.metric("open_requests") + coordinator.metric("rank_in_flight") == 0, 15)
    finally:
        log = coordinator.log()[log_start:]
        print(log[-6000:])
        coordinator.reload(models=[each | {"instances": []} for each in models])
        eventually(lambda: not coordinator.instances())
    assert "Traceback" not in log


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    leaf.configure_cert(server)
    return SimpleNamespace(
        ca_file=str(folder / "ca.pem"),
        files={"cert_file": str(folder / "cert.pem"), "key_file": str(folder / "key.pem")},
        server=server,
        client=ssl.create_default_context(cafile=folder / "ca.pem"),
    )
