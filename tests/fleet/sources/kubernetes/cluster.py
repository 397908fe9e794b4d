"""A real kube-apiserver and etcd on loopback. No kubelet runs, so the tests write each pod's status themselves."""

import base64
import contextlib
import itertools
import secrets
import ssl

import httpx
import trustme
import yaml

from coordinator.demo.launch import Server, free_ports, local_url
from tests.deploy.programs import program
from tests.support.waiting import eventually


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_ports()
        self.token = secrets.token_hex(16)
        self.ca_file = folder / "ca.crt"
        self._etcd_url = local_url(free_ports())
        self._numbers = itertools.count()
        self._running = contextlib.ExitStack()

    def __enter__(self):
        etcd, apiserver = program("etcd"), program("kube-apiserver")
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(self.folder / "tls.crt")
        issued.private_key_pem.write_to_path(key := self.folder / "tls.key")
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        peer = local_url(free_ports())
        with contextlib.ExitStack() as running:
            store = Server(
                etcd,
                f"--data-dir={self.folder / 'etcd'}",
                f"--listen-client-urls={self._etcd_url}",
                f"--advertise-client-urls={self._etcd_url}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            )
            running.enter_context(store).wait_ready(f"{self._etcd_url}/health")
            server = Server(
                apiserver,
                f"--etcd-servers={self._etcd_url}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                f"--secure-port={self.port}",
                f"--tls-cert-file={self.folder / 'tls.crt'}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={self.folder / 'tokens.csv'}",
                "--authorization-mode=RBAC",
                f"--service-account-issuer=https://127.0.0.1:{self.port}",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
                "--service-cluster-ip-range=10.0.0.0/24",
                "--disable-admission-plugins=ServiceAccount",
                # Watches then come straight from etcd, so compacting it is enough to make one expire.
                "--watch-cache=false",
            )
            running.callback(server.stop, 0)
            self.api = running.enter_context(self.client(self.token))

            def is_ready():
                assert server.process.poll() is None, server.output()[-3000:]
                with contextlib.suppress(httpx.TransportError):
                    return self.api.get("/readyz").status_code == 200

            eventually(is_ready, 120, 0.2)
            self._running = running.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def client(self, token):
        return httpx.Client(
            base_url=f"https://127.0.0.1:{self.port}",
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.ca_file),
            timeout=60,
            trust_env=False,
        )

    def call(self, method, path, body=None, content_type="application/json"):
        reply = self.api.request(method, path, json=body, headers={"content-type": content_type})
        assert reply.is_success, reply.text
        return reply.json()

    def kubeconfig(self, namespace, token=None, port=None):
        server = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self.ca_file)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token or self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        }
        file = self.folder / f"kubeconfig-{next(self._numbers)}"
        file.write_text(yaml.safe_dump(document))
        file.chmod(0o600)
        return str(file)

    def new_namespace(self, labels=None):
        name = f"team-{next(self._numbers)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return Namespace(self, name)

    def forget_history(self):
        """Compacts etcd, as the API server does every five minutes."""
        with httpx.Client(base_url=self._etcd_url, timeout=60, trust_env=False) as etcd:
            written = etcd.post("/v3/kv/put", json={"key": base64.b64encode(b"mark").decode()}).json()
            compaction = {"revision": written["header"]["revision"], "physical": True}
            etcd.post("/v3/kv/compaction", json=compaction).raise_for_status()


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.pods = f"/api/v1/namespaces/{name}/pods"

    def add_pod(self, name, ip="127.0.0.1", labels=None, annotations=None, ready=True):
        metadata = {"name": name, "labels": {"app": "engine"} | (labels or {}), "annotations": annotations}
        # A pod with no node would be deleted at once, rather than terminate.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        self.cluster.call("POST", self.pods, {"metadata": metadata, "spec": spec})
        self._patch(f"{name}/status", {"status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}]}})
        self.set_ready(name, ready)

    def add_engine(self, name, engine, labels=None, **options):
        """A pod for a stand-in. Returns the id of its instance."""
        self.add_pod(name, engine.host, {"kv-coordinator/port": str(engine.port)} | (labels or {}), **options)
        return f"{name}.{self.name}:{engine.port}"

    def set_ready(self, name, ready):
        self._patch(f"{name}/status", {"status": {"conditions": [{"type": "Ready", "status": str(ready)}]}})

    def label(self, name, labels):
        self._patch(name, {"metadata": {"labels": labels}})

    def delete_pod(self, name, grace_seconds=0):
        self.cluster.call("DELETE", f"{self.pods}/{name}", {"gracePeriodSeconds": grace_seconds})

    def token_of(self, account):
        path = f"/api/v1/namespaces/{self.name}/serviceaccounts/{account}/token"
        return self.cluster.call("POST", path, {"spec": {}})["status"]["token"]

    def _patch(self, path, change):
        self.cluster.call("PATCH", f"{self.pods}/{path}", change, "application/merge-patch+json")
