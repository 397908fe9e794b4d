import pytest

from tests.fleet.sources.kubernetes.cluster import Cluster


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    """Whatever goes wrong, neither the developer's cluster nor one that hosts the tests is reached."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace()
