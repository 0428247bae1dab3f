"""A real one-node Slurm with the prolog, the epilog and the health check of deploy/slurm. It takes root."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, ROOT, TOOLS, Node, eventually

PATH = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


class Cluster:
    """Slurm in namespaces of its own. gpulore records from outside them, as a node's service does."""

    def __init__(self, node):
        self.node = node
        shutil.copytree(ROOT / "deploy/slurm", node.dir / "slurm")
        for folder in ("bin", "allocations"):
            (node.dir / folder).mkdir()
        shutil.copy(BINARY, node.dir / "bin/gpulore")
        node.drive({"gpus": 4})
        node.use_real_processes()
        node.serve("--allocation-dir", node.dir / "allocations")
        namespaces = ["unshare", "--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
        command = [*namespaces, Path(__file__).with_name("one_node_slurm"), TOOLS / "slurm", node.dir]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=PATH, text=True)
        assert self.holder.stdout.readline() == "up\n", "Slurm did not start: run .ci/install, and this as root"

    def run(self, *command):
        own = f"/proc/{self.holder.pid}/ns"
        enter = ["nsenter", f"--target={self.holder.pid}", "--mount", "--net", "--uts", f"--pid={own}/pid_for_children"]
        command = [*enter, "chroot", self.node.dir / "root", *command]
        done = subprocess.run(command, env=PATH, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def sbatch(self, seconds, *options):
        """A job that sleeps. Its number of seconds tells its process from others."""
        return self.run("sbatch", "--parsable", "--output=/dev/null", *options, f"--wrap=sleep {seconds} || true")

    def processes(self, seconds):
        """The PIDs of those jobs' processes, as the driver would list them."""
        ours = os.readlink(f"/proc/{self.holder.pid}/ns/pid_for_children")
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                is_it = (folder / "cmdline").read_bytes() == f"sleep\0{seconds}\0".encode()
                found += [int(folder.name)] if is_it and os.readlink(folder / "ns/pid") == ours else []
            except OSError:
                continue
        return found

    def allocated(self):
        return [gpu["allocated_to"] for gpu in self.node.ask("gpus")["devices"]]

    def state(self):
        return self.run("sinfo", "--noheader", "--format=%T")


@pytest.fixture(scope="module")
def started():
    with Node() as node:
        cluster = Cluster(node)
        with cluster.holder:
            yield cluster


@pytest.fixture
def cluster(started):
    eventually(lambda: started.state() == "idle" and started.allocated() == [[]] * 4)
    yield started
    print(started.node.log()[-2000:], (started.node.dir / "slurmd.log").read_text()[-2000:])
    started.node.drive({"gpu0.compute": None, "gpu1.compute": None})
    started.run("scancel", "--user=root")


def test_a_batch_job_has_the_gpus_that_it_asked_for_until_it_ends(cluster):
    node = cluster.node
    job = cluster.sbatch(301, "--gres=gpu:2", "--account=physics")
    [pid] = eventually(lambda: cluster.processes(301))
    node.drive({"gpu0.compute": f"{pid}:900"})
    eventually(lambda: cluster.allocated() == [[f"slurm:{job}"]] * 2 + [[]] * 2)
    eventually(lambda: [row["job_id"] for row in node.ask("processes")["processes"]] == [f"slurm:{job}"])
    eventually(lambda: node.ask("job", job=job)["cpu"]["peak_rss_mib"])

    os.kill(pid, 15)
    node.drive({"gpu0.compute": None})
    eventually(lambda: node.ask("job", job=job)["outcome"] == "exited")
    report = node.ask("job", job=job)
    assert (report["user"], [gpu["peak_memory_mib"] for gpu in report["gpus"]]) == ("root", [900, None])
    group = next(group for group in node.ask("usage", group_by="account")["groups"] if group["key"] == "physics")
    assert group["allocated_gpu_hours"] > group["held_gpu_hours"] > 0


def test_an_arrays_tasks_are_jobs_of_their_own_under_the_names_that_users_know(cluster):
    array = cluster.sbatch(302, "--gres=gpu:1", "--array=7-8")
    pids = eventually(lambda: len(found := cluster.processes(302)) == 2 and found)
    cluster.node.drive({f"gpu{gpu}.compute": f"{pid}:900" for gpu, pid in enumerate(sorted(pids))})
    ids = dict(line.split() for line in cluster.run("squeue", "--noheader", "--format=%i %A").splitlines())
    assert sorted(ids) == [f"{array}_7", f"{array}_8"]
    eventually(lambda: sorted(sum(cluster.allocated(), [])) == sorted(f"slurm:{id}" for id in ids.values()))
    lines = "".join(file.read_text() for file in (cluster.node.dir / "allocations").glob("[0-9]"))
    assert {line.split()[3]: line.split()[0] for line in lines.splitlines()} == ids
    for task, id in ids.items():
        eventually(lambda task=task, id=id: cluster.node.ask("job", job=task)["job_id"] == f"slurm:{id}")


def test_an_idle_salloc_is_a_job_without_a_process_until_it_is_cancelled(cluster):
    node = cluster.node
    cluster.run("salloc", "--no-shell", "--gres=gpu:3")
    job = cluster.run("squeue", "--noheader", "--format=%A")
    eventually(lambda: cluster.allocated() == [[f"slurm:{job}"]] * 3 + [[]])
    assert [gpu["index"] for gpu in node.ask("free", count=4)["gpus"]] == [3]
    assert node.ask("job", job=job)["outcome"] == "running"

    cluster.run("scancel", job)
    eventually(lambda: cluster.allocated() == [[]] * 4 and node.ask("job", job=job)["outcome"] == "exited")
    group = next(group for group in node.ask("usage", group_by="slurm_job")["groups"] if group["key"] == job)
    assert group["allocated_gpu_hours"] > 0 == group["held_gpu_hours"]


def test_a_line_whose_epilog_never_ran_is_swept_and_a_folder_that_is_broken_drains_nothing(cluster):
    job = cluster.sbatch(303, "--gres=gpu:1")
    eventually(lambda: cluster.allocated()[0] == [f"slurm:{job}"])
    folder = cluster.node.dir / "allocations"
    with (folder / "0").open("a") as file:
        file.write("999 0 -\n")
    eventually(lambda: (folder / "0").read_text().split()[::3] == [job])

    folder.rename(cluster.node.dir / "away")
    folder.touch()
    try:
        assert cluster.run("srun", "--gres=gpu:1", "echo", "ran") == "ran"
        eventually(lambda: cluster.state() == "mixed")
    finally:
        folder.unlink()
        (cluster.node.dir / "away").rename(folder)


def test_the_health_check_drains_the_node_each_time_that_a_gpu_is_lost(cluster):
    for _ in range(2):
        cluster.node.drive({"gpu3.fail": 15})
        eventually(lambda: cluster.state() == "drained")
        assert cluster.run("sinfo", "--noheader", "--format=%E") == "gpulore: GPU 3: gpu_lost (reboot)"
        cluster.node.drive({"gpu3.fail": None})
        eventually(lambda: cluster.state() == "idle")
