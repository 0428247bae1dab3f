"""Jobs, allocations and free GPUs of nodes that push to a real backend, and are scraped into it too."""

import contextlib
import json
import subprocess
import time

import pytest
from backends import Prometheus, push_to, query, serve_fleet
from harness import BINARY, Node, VictoriaMetrics, eventually


def scrape_of(*nodes):
    targets = [f"127.0.0.1:{node.port}" for node in nodes]
    return [{"job_name": "gpulore", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}]


def start(backend, scrapes):
    if isinstance(backend, Prometheus):
        backend.start(scrapes)
    else:
        (backend.dir / "scrape.yaml").write_text(json.dumps({"scrape_configs": scrapes}))
        backend.start(f"-promscrape.config={backend.dir}/scrape.yaml")


@pytest.fixture(scope="module", params=[VictoriaMetrics, Prometheus])
def fleet(request):
    """On each of two nodes, GPU 0 is Slurm job 77's, GPU 1 has a process with one PID, and GPU 2 is free."""
    with contextlib.ExitStack() as stack:
        backend, hub, a, b = (stack.enter_context(kind()) for kind in (request.param, Node, Node, Node))
        start(backend, scrape_of(a, b))
        for place, (host, node) in enumerate({"a": a, "b": b}.items()):
            boards = {f"gpu{index}.board": 8 * place + index for index in range(3)}
            node.drive({"gpus": 3, **boards, "gpu1.util": 50, "gpu1.compute": "70001:900", "gpu1.mem_used_mib": 900})
            (node.dir / "allocations").mkdir()
            (node.dir / "allocations/0").write_text("77 0 physics\n")
            push_to(node, backend, "1s")
            node.serve("--host-name", host, "--allocation-dir", node.dir / "allocations")
        serve_fleet(hub, backend.url, "--otlp-step", "1s")
        for scraped in ("true", ""):
            points = f'count_over_time(hw_power_watts{{scraped="{scraped}"}}[5m]) > 4'
            eventually(lambda: len(query(backend, points)) == 6, within=60)  # noqa: B023

        def ask(question, **arguments):
            backend.flush()
            return hub.ask(question, **arguments)

        yield ask, a, b


def test_a_node_that_is_scraped_too_is_counted_once(fleet):
    ask, a, _ = fleet
    end = int(time.time()) - 3
    window = {"start": end - 3, "end": end, "host": "a", "index": 1}

    def samples():
        return ask("stats", metrics="power_draw_watts", **window)["gpus"][0]["metrics"]["power_draw_watts"]["samples"]

    eventually(lambda: samples() == 3)
    answer = ask("process-history", limit=2)
    assert answer["count"] == 2 and [row["host"] for row in answer["processes"]] == ["a", "b"]


def test_a_slurm_job_on_two_nodes_is_one_job_and_a_pid_on_two_is_two(fleet):
    ask, *_ = fleet
    jobs = ask("jobs")["jobs"]
    [slurm] = [job for job in jobs if job["job_id"] == "slurm:77"]
    assert [slurm[field] for field in ("hosts", "user", "account", "outcome")] == [
        ["a", "b"],
        "root",
        "physics",
        "running",
    ]
    lone = {job["job_id"]: job["host"] for job in jobs if job["job_id"].startswith("pid:70001")}
    assert sorted(lone.values()) == ["a", "b"]
    for job_id, host in lone.items():
        assert [(gpu["host"], gpu["peak_memory_mib"]) for gpu in ask("job", job=job_id)["gpus"]] == [(host, 900)]
    assert [gpu["host"] for gpu in ask("job", job="77")["gpus"]] == ["a", "b"]
    [account] = [group for group in ask("usage", group_by="account")["groups"] if group["key"] == "physics"]
    assert account["allocated_gpu_hours"] > 0 == account["held_gpu_hours"]


def test_a_run_has_its_exit_code_and_its_cpu_figures(fleet):
    ask, a, _ = fleet
    command = [BINARY, "run", "--label", "bs64", "--", "sh", "-c", "sleep 2; exit 3"]
    assert subprocess.run(command, env=a.env, capture_output=True).returncode == 3
    eventually(lambda: ask("job", job="bs64")["exit_code"] == 3)
    own, fleets = a.ask("job", job="bs64"), ask("job", job="bs64")
    for field in ("outcome", "started_at", "ended_at", "name", "user", "cpu"):
        assert fleets[field] == own[field], field


def test_an_allocated_gpu_is_free_once_its_job_has_ended(fleet):
    ask, _, b = fleet

    def free():
        return sorted((gpu["host"], gpu["index"]) for gpu in ask("free")["gpus"])

    assert [gpu["allocated_to"] for gpu in ask("gpus")["devices"]] == [["slurm:77"], [], []] * 2
    assert free() == [("a", 2), ("b", 2)]
    (b.dir / "allocations/0").unlink()
    eventually(lambda: free() == [("a", 2), ("b", 0), ("b", 2)])
    assert ask("job", job="77")["outcome"] == "running"


def test_nodes_that_are_only_scraped_are_named_as_the_reason(node):
    with Prometheus() as backend, Node() as hub:
        node.serve()
        backend.start(scrape_of(node))
        eventually(lambda: query(backend, "gpulore_gpu_up"))
        serve_fleet(hub, backend.url)
        answer = hub.ask("gpus")
        assert (
            not answer["complete"] and "none pushes" in str(answer["notes"]) and "/metrics/dcgm" in str(answer["notes"])
        )
