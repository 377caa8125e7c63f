"""The chart on a real control plane. It has no nodes, so pods are admitted and never run."""

import json
import secrets
import subprocess
from base64 import b64decode

import pytest
import trustme

from harness.cluster import Cluster, eventually, free_port
from tests.support.deployments import CHART, EXAMPLE_VALUES


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs kubectl or helm against the control plane."""
    folder = tmp_path_factory.mktemp("kubernetes")
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, authority = free_port(), secrets.token_hex(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        folder / "tls.pem"
    )
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    commands = [
        f"etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}"
        f" --listen-peer-urls={peers}",
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port}"
        " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none"
        " --tls-cert-file=tls.pem --tls-private-key-file=tls.pem --token-auth-file=tokens.csv"
        " --service-account-key-file=tls.pem --service-account-signing-key-file=tls.pem"
        " --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24",
    ]
    controllers = (
        "kube-controller-manager --kubeconfig=config --secure-port=0 --leader-elect=false"
        " --controllers=deployment,replicaset,serviceaccount,disruption,horizontalpodautoscaling"
    )

    def run(program, *arguments, check=True):
        command = [program, f"--kubeconfig={folder}/config", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not (check and (done.returncode or "Warning" in done.stderr)), done.stderr
        return done.stdout

    with Cluster() as processes:
        for command in commands:
            processes.start(command.split(), cwd=folder)
        eventually(lambda: run("kubectl", "get", "--raw=/readyz", check=False) == "ok", 60)
        processes.start(controllers.split(), cwd=folder)
        yield run


def install(run, namespace, *options):
    run("helm", "upgrade", "--install", "t", CHART, "-n", namespace, *options)


def restricted(run, namespace):
    run("kubectl", "create", "namespace", namespace)
    levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    run("kubectl", "label", "namespace", namespace, *levels)
    return namespace


def get(run, namespace, kind):
    items = json.loads(run("kubectl", "get", kind, "-n", namespace, "-o", "json"))["items"]
    return {item["metadata"]["name"]: item for item in items}


def test_every_pod_is_admitted_to_a_restricted_namespace(run):
    namespace = restricted(run, "example")
    install(run, namespace, "-f", EXAMPLE_VALUES)

    def budgets():
        return [b["status"]["expectedPods"] for b in get(run, namespace, "pdb").values()]

    # The GPU model's second pod is the autoscaler's doing.
    eventually(lambda: budgets() == [2] * 7, 60)
    for service in get(run, namespace, "services").values():
        selector = ",".join(f"{k}={v}" for k, v in service["spec"]["selector"].items())
        pods = run("kubectl", "get", "pods", "-n", namespace, "-l", selector, "-o", "name").split()
        assert len(pods) == 2 and all(service["metadata"]["name"] in pod for pod in pods)
    assert len(get(run, namespace, "networkpolicies")) == 3


def test_an_upgrade_keeps_generated_secrets_and_replaces_only_what_it_must(run):
    namespace = restricted(run, "upgraded")

    def state():
        data = get(run, namespace, "secrets")["t-secrets"]["data"]
        deployments = get(run, namespace, "deployments")
        pods = {name: one["spec"]["template"] for name, one in deployments.items()}
        return {key: b64decode(value) for key, value in data.items()} | pods

    install(run, namespace)
    first = state()
    install(run, namespace)
    assert state() == first

    install(run, namespace, "--set", "secrets.apiKeys={a,b}")
    rekeyed = state()
    assert rekeyed["api-keys"] == b"a,b"
    assert {name for name in first if first[name] != rekeyed[name]} == {"api-keys", "t-gateway"}

    install(run, namespace, "--set", "secrets.keys[0].name=search,secrets.keys[0].key=old")
    named = state()
    install(run, namespace, "--set", "secrets.keys[0].name=search,secrets.keys[0].key=new")
    assert {name for name, value in state().items() if named[name] != value} == {"keys.yaml"}

    install(run, namespace, "--reset-values")
    assert state()["api-keys"] not in (first["api-keys"], b"a,b")

    storing = ["--set", "store.databaseUrl=postgresql://database/tokenloom"]
    before = state()
    install(run, namespace, *storing)
    stored = state()
    install(run, namespace, *storing)
    assert state() == stored
    assert {name for name in before if before[name] != stored[name]} == {"t-gateway"}
