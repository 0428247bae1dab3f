"""Allocations from a gRPC server that is built from the kubelet's published api.proto. It is no real kubelet."""

import importlib
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from harness import TOOLS, eventually

PROTO = TOOLS / "forky/usr/share/gocode/src/k8s.io/kubelet/pkg/apis/podresources/v1/api.proto"
MIG = {"gpu2.mig": 1, "gpu2.mig0": "3g.40gb 2 0 40448 26", "gpu2.mig1": "2g.20gb 3 0 20096 17"}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubelet")
    # Its options for Go's generator say nothing of the messages, and would need that generator's own definitions.
    plain = re.sub(r"(?m)^(import|option) .*gogo.*$| \[\(gogoproto.*\]", "", PROTO.read_text())
    (folder / "podresources.proto").write_text(plain)
    generate = ["-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--grpc_python_out=.", "podresources.proto"]
    subprocess.run([sys.executable, *generate], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("podresources_pb2"), importlib.import_module("podresources_pb2_grpc")


class Kubelet:
    def __init__(self, api, socket):
        self.messages, self.services = api
        self.socket = socket
        self.pods = []
        self.answers = threading.Event()
        self.answers.set()

    def add(self, name, **container):
        sidecar = {"name": "sidecar", "cpu_ids": [1, 2]}
        self.pods.append({"name": name, "namespace": "ml", "containers": [sidecar, {"name": "main", **container}]})

    def give(self, name, resource, *ids):
        self.add(name, devices=[{"resource_name": resource, "device_ids": ids, "topology": {"nodes": [{"ID": 1}]}}])

    def start(self):
        kubelet = self

        class Lister(self.services.PodResourcesListerServicer):
            def List(self, request, context):
                kubelet.answers.wait(30)
                return kubelet.messages.ListPodResourcesResponse(pod_resources=kubelet.pods)

        self.server = grpc.server(ThreadPoolExecutor(4))
        self.services.add_PodResourcesListerServicer_to_server(Lister(), self.server)
        self.server.add_insecure_port(f"unix://{self.socket}")
        self.server.start()

    def stop(self):
        self.answers.set()
        self.server.stop(0).wait()


@pytest.fixture
def kubelet(api, node):
    made = Kubelet(api, node.dir / "kubelet.sock")
    made.start()
    node.drive({"gpus": 4, **MIG})
    node.serve("--pod-resources-socket", made.socket)
    yield made
    made.stop()


def allocated(node):
    return [gpu["allocated_to"] for gpu in node.ask("gpus")["devices"]]


def source(node):
    return next(source for source in node.ask("status")["sources"] if source["name"] == "allocations")


def test_whole_gpus_time_slices_and_mig_instances_go_to_their_pods(node, kubelet):
    whole, sliced, _, instance, spare = (gpu["uuid"] for gpu in node.ask("gpus")["devices"])
    assert allocated(node) == [[]] * 5
    kubelet.give("trainer-0", "nvidia.com/gpu", whole)
    kubelet.give("notebook-a", "nvidia.com/gpu.shared", f"{sliced}::0", f"{sliced}::1")
    kubelet.give("notebook-b", "nvidia.com/gpu.shared", f"{sliced}::2")
    kubelet.give("embedder", "nvidia.com/mig-2g.20gb", instance)
    kubelet.give("storage", "rdma/hca", "3")
    kubelet.give("network", "nvidia.com/hostdev", "0000:3b:00.1")
    expected = [["pod:ml/trainer-0"], ["pod:ml/notebook-a", "pod:ml/notebook-b"], [], ["pod:ml/embedder"], []]
    eventually(lambda: allocated(node) == expected)
    assert source(node)["ok"]
    offered = {gpu["uuid"] for gpu in node.ask("free", count=5)["gpus"]}
    assert spare in offered and not offered & {whole, sliced, instance}
    assert node.ask("job", job="trainer-0")["gpu_indices"] == [0]

    del kubelet.pods[0]
    eventually(lambda: node.ask("job", job="ml/trainer-0")["outcome"] == "exited")
    groups = node.ask("usage", group_by="namespace")["groups"]
    assert next(group for group in groups if group["key"] == "ml")["allocated_gpu_hours"] > 0


def test_a_kubelet_that_restarts_or_hangs_is_unknown_meanwhile_and_the_job_stays_one(node, kubelet):
    kubelet.give("trainer-0", "nvidia.com/gpu", "nvidia0")
    eventually(lambda: allocated(node)[0] == ["pod:ml/trainer-0"])
    started_at = node.ask("job", job="trainer-0")["started_at"]
    for fail, recover in [(kubelet.stop, kubelet.start), (kubelet.answers.clear, kubelet.answers.set)]:
        fail()
        eventually(lambda: allocated(node) == [None] * 5 and "does not answer" in source(node)["detail"])
        assert [gpu["status"] for gpu in node.ask("gpus")["devices"]] == ["ok"] * 5
        recover()
        eventually(lambda: allocated(node)[0] == ["pod:ml/trainer-0"])
    jobs = node.ask("jobs")["jobs"]
    assert [(job["started_at"], job["outcome"]) for job in jobs] == [(started_at, "running")]


def test_a_gpu_that_cannot_be_told_is_named_and_not_taken_for_free(node, kubelet):
    kubelet.give("lost", "nvidia.com/gpu", "GPU-00000000-gone")
    eventually(lambda: "GPU-00000000-gone" in source(node)["detail"])
    resource = {"driver_name": "gpu.nvidia.com", "pool_name": "n1", "device_name": "gpu-0"}
    kubelet.add("claimed", dynamic_resources=[{"claim_name": "one", "claim_resources": [resource]}])
    eventually(lambda: allocated(node) == [None] * 5 and "DRA" in source(node)["detail"])
