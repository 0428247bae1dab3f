"""Nodes with the stand-in driver push to a real backend, and a process without a driver answers for all."""

import contextlib
import json
import subprocess
import time
from urllib.parse import urlencode

import pytest
from backends import Prometheus2, push_to, serve_fleet
from harness import BINARY, Node, VictoriaMetrics, eventually, fetch

ODD_HOST = 'b"}or{x=~".*\\'


class Cluster:
    def __init__(self, stack, backend):
        self.stack, self.backend, self.began = stack, backend, time.time()
        self.hub = stack.enter_context(Node())
        serve_fleet(self.hub, backend.url, "--otlp-step", "1s", "--fleet-stale-after", "12s")

    def add(self, host, script):
        node = self.stack.enter_context(Node())
        node.env["GPULORE_INTERVAL"] = "200ms"
        node.drive(script)
        push_to(node, self.backend, "1s")
        node.serve("--host-name", host)
        return node

    def ask(self, question, **arguments):
        self.backend.flush()
        return self.hub.ask(question, **arguments)

    def await_rows(self, question, field, columns, expected, **arguments):
        def check():
            answer = self.ask(question, **arguments)
            assert [tuple(row.get(column) for column in columns.split()) for row in answer[field]] == expected
            return answer

        return eventually(check, within=40)


@pytest.fixture(params=[VictoriaMetrics, Prometheus2])
def cluster(request):
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(request.param())
        backend.start()
        yield Cluster(stack, backend)


def test_the_present_is_each_nodes_own_and_hosts_with_equal_uuids_stay_apart(cluster):
    a = cluster.add("a", {"gpus": 2, "gpu*.util": 29, "gpu1.compute": "70001:900 70002:?", "gpu0.throttle": 0x24})
    cluster.add(ODD_HOST, {"gpu0.util": 93, "gpu0.compute": "70001:50"})
    rows = [("a", 0, 29), ("a", 1, 29), (ODD_HOST, 0, 93)]
    assert cluster.await_rows("gpus", "devices", "host index gpu_utilization_percent", rows)["complete"]
    cluster.await_rows("gpus", "devices", "host", [(ODD_HOST,)], host=ODD_HOST)
    cluster.await_rows("peak", "gpus", "host peak_percent", [("a", 29), (ODD_HOST, 93)], index=0)
    assert fetch(f"{cluster.hub.url}/api/v1/peak?" + urlencode({"host": '.*"}or{a="'}))[0] == 404
    assert cluster.ask("process-history", name='.*"|(', pod="\\", user="\0\ufffd")["count"] == 0
    assert cluster.ask("summary")["total_power_draw_watts"] == 210
    status = cluster.ask("status")
    assert status["fleet"] and status["newest_sample_at"] and status["sources"][0]["ok"]

    def metrics_agree():
        own, fleets = a.ask("metrics", index=0), cluster.ask("metrics", host="a", index=0)
        moving = ("notes", "sampled_at", "age_seconds", "last_seen", "unavailable", "energy_joules")
        steady = [field for field in own if field not in moving and not field.endswith("_seconds")]
        assert {field: fleets[field] for field in steady} == {field: own[field] for field in steady}
        return True

    eventually(metrics_agree)
    rows = [("a", 70001, 900), ("a", 70002, None), (ODD_HOST, 70001, 50)]
    cluster.await_rows("processes", "processes", "host pid memory_used_mib", rows)
    top = [BINARY, "top", "--fleet-url", cluster.backend.url, "--otlp-step", "1s"]
    screen = subprocess.check_output(top, env=cluster.hub.env | {"COLUMNS": "120"}, text=True)
    assert all(text in screen for text in ("2 hosts", "93%", "70002", "mean of 3 GPUs")), screen
    a.drive({"gpu1.compute": "70002:?"})
    cluster.await_rows("processes", "processes", "host pid memory_used_mib", rows[1:])
    cluster.await_rows("process-history", "processes", "pid running", [(70001, False), (70002, True)], host="a")
    cluster.await_rows("events", "events", "host pid", [("a", 70001)], kinds="process_exited")


def test_a_lost_gpu_and_a_silent_node_are_shown_as_such(cluster):
    a, b = cluster.add("a", {"gpus": 2}), cluster.add("b", {"gpu0.util": 40})
    cluster.await_rows("gpus", "devices", "status", [("ok",)] * 3)
    b.stop()
    stopped = time.time()
    a.drive({"gpu1.xids": "79"})
    cluster.await_rows("events", "events", "host index xid", [("a", 1, 79)], kinds="xid")
    a.drive({"gpu1.fail": 15})
    answer = cluster.await_rows("gpus", "devices", "host status", [("a", "ok"), ("a", "lost"), ("b", "stale")])
    assert not answer["complete"] and answer["devices"][2]["last_seen"]
    assert answer["devices"][2]["gpu_utilization_percent"] is None

    # Past the time in which it counts as recently reported, only the backend's index remembers it.
    eventually(lambda: time.time() > stopped + 15)
    assert not cluster.await_rows("peak", "gpus", "coverage peak_percent", [(0, None)], host="b", window="5s")[
        "complete"
    ]
    cluster.await_rows("peak", "gpus", "peak_percent", [(40,)], host="b", window="all")
    own = [(finding["kind"], finding["active"], finding["since"]) for finding in a.ask("diagnose")["findings"]]
    assert {kind for kind, _, _ in own} == {"gpu_lost", "xid"}
    assert cluster.await_rows("diagnose", "findings", "kind active since", own)["verdict"] == "CRITICAL"
    assert cluster.ask("diagnose", host="b")["verdict"] == "INCOMPLETE"


def test_mig_instances_are_listed_and_their_gpu_is_counted_once(cluster):
    instances = {"gpu0.mig0": "3g.40gb 1 0 40000 700", "gpu0.mig1": "1g.10gb 2 0 10000 30"}
    node = cluster.add("a", {"gpu0.mig": 1, "gpu0.compute": "70001:600@0", **instances})
    own = eventually(lambda: [row for row in node.ask("gpus")["devices"] if row.get("is_mig")])
    columns = "uuid parent_gpu mig_profile memory_used_mib"
    cluster.await_rows("gpus", "devices", columns, [tuple(row[name] for name in columns.split()) for row in own])
    assert cluster.ask("summary")["device_count"] == 1
    assert cluster.ask("metrics", uuid=own[0]["uuid"])["power_draw_watts"] == 70
    cluster.await_rows("processes", "processes", "pid", [(70001,)], uuid=own[0]["uuid"])
    cluster.await_rows("peak", "gpus", "peak_memory_used_mib", [(30,)], uuid=own[1]["uuid"])


def test_a_large_fleet_gets_totals_and_its_highest_and_a_machines_event_has_its_host(cluster):
    quiet = {"gpus": 40, "gpu*.util": 10, "gpu*.fail.nvmlDeviceGetPcieThroughput": 3}
    cluster.add("a", quiet)
    b = cluster.add("b", {**quiet, "gpu39.util": 90})
    eventually(lambda: cluster.ask("summary")["ok_count"] == 80, within=60)
    for question, field in [("peak", "gpus"), ("stats", "gpus"), ("history", "series")]:
        answer = cluster.ask(question, start=int(cluster.began))
        assert (answer["count"], len(answer[field]), answer["truncated"]) == (80, 64, True)
        assert (answer[field][-1]["host"], answer[field][-1]["index"], answer["overall"][0]["max"]) == ("b", 39, 90)
        assert any("give host or index" in note for note in answer["notes"])
    subprocess.run([BINARY, "pause", "--for", "2s"], env=b.env, check=True)
    eventually(lambda: ("b", "gap") in [(row["host"], row["kind"]) for row in cluster.ask("events")["events"]], 60)
    assert cluster.ask("events", host="a", kinds="gap")["count"] == 0


def test_many_events_are_counted_by_the_backend_and_many_processes_are_summed(victoria_metrics):
    victoria_metrics.start()
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, victoria_metrics)
        node = cluster.add("a", {"gpu0.compute": " ".join(f"{70000 + n}:{n}" for n in range(1, 41))})
        answer = cluster.await_rows("processes", "processes", "memory_used_mib", [(n,) for n in range(40, 8, -1)])
        assert not answer["complete"] and "32 largest" in " ".join(answer["notes"])
        groups = cluster.ask("usage", group_by="process", limit=100)["groups"]
        assert "unknown" in [group["key"] for group in groups]

        newest, uuid = int(cluster.began * 1000), node.ask("gpus")["devices"][0]["uuid"]
        for xid in range(100):
            labels = {"host_name": "a", "hw_id": uuid, "kind": "xid", "severity": "info", "edge": "first"}
            times = [newest - xid - 1000 * back for back in range(30)][::-1]
            line = {"metric": {"__name__": "gpulore_event_milliseconds", "xid": str(xid), **labels}}
            body = json.dumps({**line, "values": times, "timestamps": times}).encode()
            assert fetch(f"{victoria_metrics.url}/api/v1/import", body)[0] == 204
        eventually(lambda: cluster.ask("events", kinds="xid")["count"] == 3000)
        cluster.await_rows("events", "events", "xid", [(xid,) for xid in range(25)], kinds="xid")


def test_a_real_backends_limits_are_met_or_named(node, victoria_metrics):
    victoria_metrics.start("-search.maxPointsPerTimeseries=100", "-search.maxUniqueTimeseries=3")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, victoria_metrics)
        cluster.add("a", {"gpus": 2, "gpu*.util": 7})
        cluster.add("b", {"gpus": 2})
        cluster.await_rows("gpus", "devices", "status", [("ok",)] * 2, host="a")
        answer = cluster.ask("history", host="a", window="10m", step="1s")
        assert [max(filter(None, series["max"])) for series in answer["series"]] == [7, 7]
        assert "ask about one host" in eventually(
            lambda: (reply := fetch(f"{cluster.hub.url}/api/v1/gpus"))[0] == 400 and reply[1]
        )


def test_a_question_needs_no_server_and_says_when_the_backend_is_unreachable(node, victoria_metrics):
    done = subprocess.run(
        [BINARY, "gpus", "--fleet-url", victoria_metrics.url], env=node.env, capture_output=True, text=True
    )
    assert done.returncode == 1 and "unreachable" in done.stderr
    victoria_metrics.start()
    answer = node.cli("gpus", "--fleet-url", victoria_metrics.url)
    assert not answer["complete"] and "usePrometheusNaming" in " ".join(answer["notes"])
