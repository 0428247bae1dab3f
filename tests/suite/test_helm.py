"""The chart, installed into a real API server. No pod runs."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
import yaml
from harness import ROOT, eventually, tool

CHART = ROOT / "deploy/helm/gpulore"
IMAGE = "image.repository=registry.example.org/gpulore"
EVERYTHING = (
    "driver.source=host,kernelLog=true,networkPolicy.enabled=true,serviceMonitor.enabled=true,"
    "serviceMonitor.labels.release=prometheus,otlp.endpoint=http://collector:4317,otlp.protocol=grpc,"
    "otlp.headersSecret=otlp,auth.existingSecret=mine,auth.allowedHosts={gpus.example.org},"
    "priorityClassName=system-node-critical,imagePullSecrets[0].name=pull,podLabels.team=ml,allocations.enabled=true,"
    "notify.secret=targets,notify.severity=critical,notify.publicUrl=https://gpus.example.org,"
    "health.readiness=true,health.expectGpus=8,health.strict=true,"
    "serviceMonitor.dcgm.enabled=true,serviceMonitor.dcgm.job=dcgm-exporter,driver.yieldToOperator=client"
)
# The operator's own schema is not at hand, so a ServiceMonitor is checked as an object, and not field by field.
SERVICE_MONITOR = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {plural: servicemonitors, kind: ServiceMonitor}
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


class Cluster:
    """etcd and kube-apiserver in a network namespace that has only loopback."""

    def __init__(self, directory: Path):
        self.directory = directory
        self.children: list[subprocess.Popen] = []
        self.enter: list[str] = []

    def start(self):
        here = self.directory
        (here / "tokens").write_text("secret,admin,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", here / "key", "2048"], check=True, capture_output=True)
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": str(here / "apiserver.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (here / "config").write_text(json.dumps(config))
        (here / "config").chmod(0o600)

        hold = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.children.append(holder)
        assert holder.stdout.readline() == "up\n", "no network namespace can be made"
        self.enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        self.spawn("etcd", f"--data-dir={here}/etcd", "--unsafe-no-fsync")
        self.spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--allow-privileged",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--cert-dir={here}",
            f"--token-auth-file={here}/tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={here}/key",
            f"--service-account-signing-key-file={here}/key",
        )
        eventually(lambda: self.run("kubectl", "get", "--raw=/readyz").returncode == 0, within=120)
        self.ok("kubectl", "apply", "--filename=-", input=SERVICE_MONITOR)
        self.ok("kubectl", "wait", "--for=condition=Established", "crd", "--all")

    def spawn(self, program, *arguments):
        with open(self.directory / f"{program}.log", "wb") as log:
            self.children.append(subprocess.Popen([*self.enter, tool(program), *arguments], stdout=log, stderr=log))

    def run(self, program, *arguments, input=""):
        env = {"PATH": "/usr/bin:/bin", "HOME": str(self.directory), "KUBECONFIG": str(self.directory / "config")}
        command = [*self.enter, tool(program), *arguments]
        return subprocess.run(command, env=env, input=input, capture_output=True, text=True, check=False)

    def ok(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def install(self, release, values=""):
        self.ok("helm", "upgrade", "--install", release, CHART, "--set", IMAGE, "--set", values)

    def get(self, kind, name):
        return json.loads(self.ok("kubectl", "get", kind, name, "--output=json"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory) -> Iterator[Cluster]:
    made = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        made.start()
        yield made
    finally:
        for child in reversed(made.children):
            child.kill()
            child.communicate()


def helm(*arguments):
    return subprocess.run([tool("helm"), *arguments], capture_output=True, text=True, check=False)


def rendered(values=""):
    done = helm("template", "gpulore", CHART, "--set", IMAGE, "--set", values)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pod_of(manifests):
    daemon_set = next(item for item in yaml.safe_load_all(manifests) if item["kind"] == "DaemonSet")
    return daemon_set["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", ["", EVERYTHING, "processes.enabled=false,affinity=null,networkPolicy.enabled=true"])
def test_the_api_server_accepts_every_field(cluster, values):
    assert helm("lint", "--strict", CHART, "--set", IMAGE, "--set", values).returncode == 0
    cluster.ok("kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename=-", input=rendered(values))


def test_the_api_server_would_refuse_a_misspelt_field(cluster):
    misspelt = rendered().replace("hostPID", "hostPid")
    done = cluster.run("kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename=-", input=misspelt)
    assert done.returncode != 0 and "hostPid" in done.stderr


def test_an_upgrade_keeps_the_token_and_each_release_has_its_own(cluster):
    cluster.install("one")
    token = cluster.get("secret", "one-gpulore")["data"]["token"]
    cluster.install("one", "store.retention=7d")
    cluster.install("two")
    assert cluster.get("secret", "one-gpulore")["data"]["token"] == token
    assert cluster.get("secret", "two-gpulore")["data"]["token"] != token


def test_a_missing_image_and_a_misspelt_value_are_named():
    assert "image.repository" in helm("template", CHART).stderr
    assert "kernellog" in helm("template", CHART, "--set", IMAGE, "--set", "kernellog=true").stderr


def test_by_default_it_sees_every_gpu_without_reserving_one_or_being_privileged():
    container = pod_of(rendered())["containers"][0]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert "nvidia.com/gpu" not in json.dumps(container["resources"])
    assert container["securityContext"]["runAsNonRoot"] and "privileged" not in container["securityContext"]


def test_with_the_operators_nri_plugin_it_asks_for_no_runtime_class():
    manifests = rendered("driver.source=cdi,podAnnotations.team=ml")
    template = next(item for item in yaml.safe_load_all(manifests) if item["kind"] == "DaemonSet")["spec"]["template"]
    annotation = f"nvidia.cdi.k8s.io/container.{template['spec']['containers'][0]['name']}"
    assert template["metadata"]["annotations"] == {annotation: "management.nvidia.com/gpu=all", "team": "ml"}
    assert "runtimeClassName" not in template["spec"] and "privileged" not in manifests


@pytest.mark.parametrize("label", ["client", "dcgm-exporter"])
def test_the_operator_can_take_it_off_a_node(label):
    selector = pod_of(rendered(f"driver.yieldToOperator={label}"))["nodeSelector"]
    assert selector == {"kubernetes.io/os": "linux", f"nvidia.com/gpu.deploy.{label}": "true"}
    assert pod_of(rendered())["nodeSelector"] == {"kubernetes.io/os": "linux"}


@pytest.mark.parametrize("own", [False, True])
def test_dcgm_exporters_names_can_be_scraped_alone_or_beside_its_own(own):
    manifests = rendered(f"serviceMonitor.dcgm.enabled=true,serviceMonitor.enabled={str(own).lower()}")
    monitor = next(item for item in yaml.safe_load_all(manifests) if item["kind"] == "ServiceMonitor")
    endpoints = monitor["spec"]["endpoints"]
    assert [endpoint["path"] for endpoint in endpoints] == ["/metrics"] * own + ["/metrics/dcgm"]
    assert all(endpoint["authorization"]["credentials"]["key"] == "token" for endpoint in endpoints)


def test_without_processes_it_sees_nothing_of_other_pods():
    pod = pod_of(rendered("processes.enabled=false"))
    assert not pod["hostPID"] and "supplementalGroups" not in pod["securityContext"]
    assert [volume["name"] for volume in pod["volumes"] if "hostPath" in volume] == ["store"]


def test_allocations_take_root_and_the_kubelets_directory_and_nothing_more():
    pod = pod_of(rendered("allocations.enabled=true"))
    container = pod["containers"][0]
    mount = next(mount for mount in container["volumeMounts"] if mount["name"] == "pod-resources")
    assert {"name": "GPULORE_POD_RESOURCES_SOCKET", "value": f"{mount['mountPath']}/kubelet.sock"} in container["env"]
    rights = container["securityContext"]
    assert (rights["runAsUser"], rights["runAsNonRoot"], rights["capabilities"]) == (0, False, {"drop": ["ALL"]})
    assert pod["initContainers"][0]["command"][2] == "0:65532" and "privileged" not in rights
    assert "pod-resources" not in rendered() + rendered("allocations.enabled=true,processes.enabled=false")


def test_readiness_can_follow_the_nodes_health_without_hiding_its_history():
    manifests = rendered("health.readiness=true,health.expectGpus=8")
    assert pod_of(manifests)["containers"][0]["readinessProbe"]["exec"]["command"][1:] == ["health", "--expect-gpus=8"]
    service = next(item for item in yaml.safe_load_all(manifests) if item["kind"] == "Service")
    assert service["spec"]["publishNotReadyAddresses"]
