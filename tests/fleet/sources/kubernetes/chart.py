"""Runs helm, apart from the developer's own settings and clusters."""

import json
import os

from tests.deploy.programs import DEPLOY, output_of, program
from tests.support.waiting import eventually

CHART = DEPLOY / "helm/kv-coordinator"


def helm(home, kubeconfig, *words, values=None, run=output_of):
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "KUBECONFIG": str(kubeconfig)}
    return run(program("helm"), *words, "--values=-", input=json.dumps(values or {}), env=env)


def install_custom_kinds(cluster, group="monitoring.coreos.com", kinds=("ServiceMonitor", "PrometheusRule")):
    """With no schema. By default, the Prometheus Operator's."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in kinds:
        plural = f"{kind.lower()}s"
        version = {"name": "v1", "served": True, "storage": True, "schema": schema}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]}
        approval = {"api-approved.kubernetes.io": "unapproved, for tests"} if group.endswith(".k8s.io") else {}
        definition = {"metadata": {"name": f"{plural}.{group}", "annotations": approval}, "spec": spec}
        cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda plural=plural: plural in cluster.api.get(f"/apis/{group}/v1").text)
