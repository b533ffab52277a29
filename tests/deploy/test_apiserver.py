"""A real kube-apiserver validates the chart. It has no controllers and no nodes, so no pod runs."""

import json
import secrets

import pytest

from deploy.manifests import (
    CHART,
    build_pods,
    check_output,
    find_pod_spec,
    parametrize_profiles,
    render_chart,
    require_programs,
    run_tool,
)
from deploy.processes import start_process
from surecall.core.network import find_free_port

pytestmark = require_programs("helm", "etcd", "kube-apiserver", "kubectl", "openssl")
CUSTOM_KINDS = {"HTTPRoute", "LeaderWorkerSet", "ScaledObject", "ServiceMonitor"}
RESTRICTED = {
    "apiVersion": "v1",
    "kind": "Namespace",
    "metadata": {"name": "ai", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}},
}


def write_credentials(directory, port):
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    check_output(run_tool("openssl", "genrsa", "-out", directory / "accounts.key", "2048"))
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certs/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "ai"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs helm or kubectl against a fresh API server, in a namespace under Pod Security `restricted`."""
    directory, port = tmp_path_factory.mktemp("cluster"), find_free_port()
    clients, peers = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    write_credentials(directory, port)

    def run_client(*command, stdin=None):
        return run_tool(
            *command, stdin=json.dumps(stdin), env={"KUBECONFIG": directory / "kubeconfig", "HOME": directory}
        )

    etcd = (
        f"etcd --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers} "
        f"--initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
    )
    apiserver = (
        f"kube-apiserver --etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs "
        "--token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 "
        "--service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key "
        "--service-account-issuer=test --disable-admission-plugins=ServiceAccount"
    )

    def is_ready():
        return (directory / "certs").exists() and run_client(
            "kubectl", "get", "--raw=/readyz"
        ).returncode == 0

    with (
        start_process(etcd.split(), directory / "etcd.log", (directory / "default.etcd").exists),
        start_process(apiserver.split(), directory / "apiserver.log", is_ready),
    ):
        check_output(run_client("kubectl", "create", "--filename=-", stdin=RESTRICTED))
        yield run_client


def submit_objects(cluster, objects):
    object_list = {"apiVersion": "v1", "kind": "List", "items": objects}
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    return cluster("kubectl", "create", *flags, stdin=object_list)


@parametrize_profiles
def test_objects_and_their_pods_are_accepted(cluster, values):
    objects = render_chart(values)
    submitted = [manifest for manifest in objects if manifest["kind"] not in CUSTOM_KINDS] + list(
        build_pods(objects)
    )
    assert check_output(submit_objects(cluster, submitted)).count("created") == len(submitted)


def test_restricted_namespace_rejects_root_pod(cluster):
    objects = render_chart({"podSecurityContext": {"runAsUser": 0}})
    assert find_pod_spec(objects, "front")["securityContext"]["runAsUser"] == 0
    assert 'violates PodSecurity "restricted' in submit_objects(cluster, list(build_pods(objects))).stderr


def test_upgrades_keep_the_worker_secret_and_removal_keeps_the_database(cluster):
    def upgrade_release(values):
        check_output(cluster("helm", "upgrade", "--install", "live", CHART, "--values=-", stdin=values))
        return check_output(
            cluster("kubectl", "get", "secret/live-worker", "--output=jsonpath={.data.secret}")
        )

    first = upgrade_release({})
    assert len(first) == 64
    assert upgrade_release({"worker": {"replicas": 2}, "image": {"tag": "next"}}) == first
    stores = {
        "database": {"name": "stores", "key": "database"},
        "limits": {"name": "stores", "key": "limits"},
    }
    assert upgrade_release({"front": {"replicas": 2}, "secrets": stores}) == first
    check_output(cluster("helm", "uninstall", "live"))
    (claim,) = json.loads(check_output(cluster("kubectl", "get", "pvc", "--output=json")))["items"]
    assert "deletionTimestamp" not in claim["metadata"]
