"""A day of the demo goes to a real backend, and the fleet's answers must be the node's own.

The same day goes in again as dcgm-exporter would have shown it, and those answers must agree as far as they can.
"""

import csv
import subprocess
from datetime import datetime

import pytest
from backends import Prometheus, await_backlog, give_backlog, push_to, query, serve_fleet
from dcgm_exporter import INTERVAL, gpu, load, pod, series_of
from frontend import Frontend
from harness import BINARY, DEMO_TIME, Node, VictoriaMetrics, eventually

STEP = 60
HOURS = [f"{state}_gpu_hours" for state in ("held", "busy", "idle", "allocated", "unused")]
AMOUNTS = [*HOURS, "memory_gib_hours", "energy_kwh", "cost", "unused_cost"]


class Pair:
    def __init__(self, node, hub, backend):
        self.node, self.hub, self.backend = node, hub, backend
        self.end = (int(node.now()) // STEP - 1) * STEP

    def ask(self, question, hours=20, **arguments):
        """The node's answer and the fleet's, for a window of whole steps."""
        arguments = {"start": self.end - hours * 3600, "end": self.end, **arguments}
        return self.node.ask(question, **arguments), self.hub.ask(question, **arguments)

    def rows(self, question, field, **arguments):
        own, fleets = self.ask(question, **arguments)
        assert own[field], "the node has nothing to compare"
        return zip(own[field], fleets[field], strict=True)


@pytest.fixture(scope="module", params=[VictoriaMetrics, Prometheus])
def pair(request):
    with request.param() as backend, Frontend(backend.url) as frontend, Node() as node, Node() as hub:
        backend.start()
        node.set_clock(DEMO_TIME)
        hub.set_clock(node.now())
        give_backlog(node, hours=24)
        push_to(node, backend, f"{STEP}s")
        node.serve("--host-name", "node-a")
        await_backlog(node, STEP)
        eventually(
            lambda: query(backend, "last_over_time(gpulore_export_lag_seconds[1m])", time=node.now()), within=300
        )
        serve_fleet(hub, frontend.url, "--otlp-step", f"{STEP}s", "--fleet-stale-after", "5m")
        yield Pair(node, hub, backend)


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def same(own, fleets, *fields):
    assert {field: fleets[field] for field in fields} == {field: own[field] for field in fields}


def close(own, fleets, *fields, rel=0.005):
    for field in fields:
        expected = None if own[field] is None else pytest.approx(own[field], rel=rel, abs=0.011)
        assert fleets[field] == expected, (field, own, fleets)


def in_the_same_step(own, fleets, *fields):
    for field in fields:
        assert 0 <= seconds(own[field]) - seconds(fleets[field]) < STEP, (field, own, fleets)


def test_peaks_are_the_nodes_own_with_their_times_and_processes(pair):
    for own, fleets in pair.rows("peak", "gpus"):
        same(own, fleets, "host", "index", "uuid", "name", "peak_percent", "peak_memory_used_mib", "memory_total_mib")
        close(own, fleets, "mean_percent", "coverage")
        in_the_same_step(own, fleets, "peak_at", "peak_memory_at")
        for at_peak in ("processes_at_peak", "processes_at_peak_memory"):
            assert {row["pid"] for row in fleets[at_peak]} >= {row["pid"] for row in own[at_peak]}


def test_an_answer_says_its_true_resolution_and_that_it_is_simulated(pair):
    own, fleets = pair.ask("peak", hours=1)
    assert own["resolution_seconds"] < fleets["resolution_seconds"] == STEP and fleets["simulated"]
    assert fleets["overall"][0]["max"] == max(gpu["peak_percent"] for gpu in own["gpus"])


def test_stats_have_true_maxima_means_and_increases_and_mark_the_rest_approximate(pair):
    gauges = ["gpu_utilization_percent", "memory_used_mib", "power_draw_watts", "temperature_celsius"]
    for own, fleets in pair.rows("stats", "gpus", hours=10, metrics=",".join([*gauges, "energy_joules"])):
        for metric in gauges:
            mine, theirs = own["metrics"][metric], fleets["metrics"][metric]
            same(mine, theirs, "max")
            close(mine, theirs, "mean", "previous_mean", "coverage")
            in_the_same_step(mine, theirs, "max_at")
            assert theirs["approximate"]
            assert mine["min"] <= theirs["min"] <= theirs["p50"] <= theirs["p95"] <= theirs["p99"] <= mine["max"]
        close(own["metrics"]["energy_joules"], fleets["metrics"]["energy_joules"], "increase", "resets")


def test_the_seconds_under_each_flag_are_the_nodes_own_to_within_the_steps_at_their_edges(pair):
    hot = 0
    for own, fleets in pair.rows("stats", "gpus", metrics="throttle_reasons_mask"):
        mine, theirs = (row["metrics"]["throttle_reasons_mask"] for row in (own, fleets))
        assert theirs["mean"] is None
        for flag in mine["seconds_by_flag"] | theirs["seconds_by_flag"]:
            expected = pytest.approx(mine["seconds_by_flag"].get(flag, 0), rel=0.05, abs=10 * STEP)
            assert theirs["seconds_by_flag"].get(flag, 0) == expected, flag
        hot += theirs["seconds_by_flag"].get("sw_thermal_slowdown", 0)
    assert hot > 10 * STEP


def test_a_series_has_the_nodes_steps_also_where_the_window_cuts_them(pair):
    arguments = {"metrics": "gpu_utilization_percent,power_draw_watts", "step": "17m"}
    for own, fleets in pair.rows("history", "series", **arguments):
        same(own, fleets, "uuid", "metric", "max")
        for mine, theirs in zip(own["mean"], fleets["mean"], strict=True):
            assert theirs == (None if mine is None else pytest.approx(mine, rel=0.03, abs=0.011))


def identity(process):
    return process["gpu_uuid"], process["pid"], process["first_seen"]


@pytest.mark.parametrize("narrowing", [{}, {"name": "PYTH"}, {"index": 7}, {"limit": 3}])
def test_processes_are_the_nodes_own(pair, narrowing):
    own, fleets = pair.ask("process-history", **{"limit": 100, **narrowing})
    assert fleets["count"] == own["count"] > 0
    assert [row["peak_memory_mib"] for row in fleets["processes"]] == [
        row["peak_memory_mib"] for row in own["processes"]
    ]
    if "limit" in narrowing:
        return
    for mine, theirs in zip(*(sorted(answer["processes"], key=identity) for answer in (own, fleets)), strict=True):
        same(mine, theirs, "gpu_index", "pid", "name", "script", "user", "pod", "slurm_job", "type", "first_seen")
        same(mine, theirs, "memory_mib")
        close(mine, theirs, "mean_memory_mib", rel=0.02)
        in_the_same_step(mine, theirs, "peak_at")
        if seconds(mine["last_seen"]) < pair.end:
            same(mine, theirs, "last_seen", "running")


def test_jobs_are_the_nodes_own(pair):
    own, fleets = pair.ask("jobs", limit=8)
    assert fleets["count"] == own["count"] > 0
    for mine, theirs in zip(own["jobs"], fleets["jobs"], strict=True):
        same(mine, theirs, "name", "user", "gpu_indices", "started_at")
    longest = pair.ask("jobs", sort="gpu_hours", user="nlp", limit=1)[0]["jobs"][0]["job_id"]
    mine, theirs = (side.ask("job", job=longest) for side in (pair.node, pair.hub))
    same(mine, theirs, "job_id", "gpu_indices", "peak_memory_mib")
    close(mine, theirs, "mean_utilization_percent", rel=0.03)


def test_the_same_gpus_have_room(pair):
    own, fleets = (side.ask("free", memory_mib="1GiB") for side in (pair.node, pair.hub))
    assert {row["uuid"] for row in fleets["gpus"]} == {row["uuid"] for row in own["gpus"]} != set()


def test_the_fastest_growing_process_is_found(pair):
    ((own, fleets),) = pair.rows("process-history", "processes", sort="growth", limit=1, name="serve")
    same(own, fleets, "gpu_uuid", "name")
    close(own, fleets, "growth_mib_per_hour", rel=0.05)


@pytest.mark.parametrize(
    "group_by", ["gpu", "host", "user", "process", "container", "pod", "namespace", "slurm_job", "account"]
)
@pytest.mark.parametrize("narrowing", [{}, {"index": 7}])
def test_usage_is_the_nodes_own(pair, group_by, narrowing):
    own, fleets = pair.ask("usage", group_by=group_by, limit=100, price_per_gpu_hour=2, **narrowing)
    close(own["total"], fleets["total"], *AMOUNTS, rel=0.0001)
    groups = [{(group["key"], group.get("uuid")): group for group in answer["groups"]} for answer in (own, fleets)]
    assert groups[0].keys() == groups[1].keys()
    for key, group in groups[0].items():
        close(group, groups[1][key], *AMOUNTS, rel=0.0001)


def test_waste_by_two_groupings_is_the_nodes_own(pair):
    for first, second in (("user", "account"), ("day", "namespace")):
        answers = pair.ask("usage", group_by=first, then_by=second, limit=100)
        own, fleets = ({(row["key"], row["then_key"]): row for row in answer["groups"]} for answer in answers)
        assert own.keys() == fleets.keys() and len(own) > 3
        for key, group in own.items():
            close(group, fleets[key], *HOURS, rel=0.0001)


def scheduled(answer, since):
    """The pods and Slurm jobs that began after the export did, or go on, by their ids."""
    jobs = (job for job in answer["jobs"] if job["job_id"].startswith(("slurm:", "pod:")))
    return {job["job_id"]: job for job in jobs if seconds(job["started_at"]) > since}


def test_allocations_and_outcomes_are_the_nodes_own(pair):
    answers = pair.ask("jobs", hours=5, limit=100)
    own, fleets = (scheduled(answer, pair.end - 20 * 3600) for answer in answers)
    assert answers[0]["count"] == answers[1]["count"] and own.keys() == fleets.keys() and len(own) > 3
    for job_id, job in own.items():
        same(job, fleets[job_id], "user", "gpu_indices", "outcome", "started_at")
        assert fleets[job_id].get("account") == job.get("account")
        if job["ended_at"]:
            same(job, fleets[job_id], "peak_memory_mib")
            close(job, fleets[job_id], "gpu_hours", "allocated_gpu_hours", "energy_kwh", rel=0.03)
    own, fleets = (side.ask("job", job="bs32") for side in (pair.node, pair.hub))
    same(own, fleets, "job_id", "outcome", "exit_code", "cpu", "peak_memory_mib")
    assert fleets["bottleneck"]["kind"] == own["bottleneck"]["kind"]


@pytest.mark.parametrize("narrowing", [{}, {"kinds": "xid"}, {"min_severity": "warning"}, {"kinds": "process_started"}])
def test_events_are_the_nodes_own(pair, narrowing):
    def agree():
        own, fleets = pair.ask("events", limit=1000, **narrowing)
        assert fleets["count"] == own["count"] > 0
        assert sorted(fleets["events"], key=str) == sorted(own["events"], key=str)
        return True

    # An event's end may be newer than the last push.
    eventually(agree, within=2 * STEP + 10)


def test_findings_are_the_nodes_own(pair):
    def found(answer):
        fields = ("uuid", "kind", "severity", "pid", "active", "hardware", "advice")
        return answer["verdict"], sorted(str([finding[field] for field in fields]) for finding in answer["findings"])

    def agree():
        own, fleets = pair.node.ask("diagnose"), pair.hub.ask("diagnose")
        assert own["findings"] and found(fleets) == found(own)
        assert all(finding["evidence"] for finding in fleets["findings"])
        return True

    # The story goes on, so a finding may be newer than the last push.
    eventually(agree, within=2 * STEP + 10)


def test_a_past_moment_is_answered_from_its_step(pair):
    at = pair.end - 3 * 3600 + 30
    own, fleets = (side.ask("metrics", index=0, at=at) for side in (pair.node, pair.hub))
    same(own, fleets, "status", "uuid", "name", "driver_version", "cuda_version", "serial", "memory_total_mib")
    assert fleets["unavailable"].keys() == own["unavailable"].keys()
    own, fleets = ({row["pid"] for row in side.ask("processes", at=at)["processes"]} for side in (pair.node, pair.hub))
    assert own and fleets >= own
    assert pair.hub.ask("summary", at=pair.end - 30 * 3600)["ok_count"] == 0


def test_a_short_window_long_ago_is_answered_within_the_limit_on_selectors(pair):
    with Frontend(pair.backend.url) as frontend, Node() as hub:
        hub.set_clock(pair.node.now() + 45 * 86400)
        serve_fleet(hub, frontend.url, "--otlp-step", f"{STEP}s")
        later = Pair(pair.hub, hub, pair.backend)
        later.end = pair.end
        for question in ("peak", "process-history", "events", "usage", "jobs"):
            then, now = later.ask(question, hours=4)
            assert (now["count"], now["complete"]) == (then["count"], then["complete"]) and now["count"], question
        assert hub.ask("job", job="bs32")["outcome"] == "succeeded"


DCGM_FIELDS = {
    "gpu_utilization_percent": ("DEV_GPU_UTIL", 1),
    "memory_used_mib": ("DEV_FB_USED", 1),
    "memory_total_mib": ("DEV_FB_TOTAL", 1),
    "power_draw_watts": ("DEV_POWER_USAGE", 1),
    "energy_joules": ("DEV_TOTAL_ENERGY_CONSUMPTION", 1000),
    "temperature_celsius": ("DEV_GPU_TEMP", 1),
    "sm_clock_mhz": ("DEV_SM_CLOCK", 1),
    "throttle_reasons_mask": ("DEV_CLOCKS_EVENT_REASONS", 1),
}


def scrapes_of(node):
    """The node's first sample of every half minute, with the labels of its GPU's allocation and its last XID."""
    jobs = scheduled(node.ask("jobs", window="24h", limit=500), 0).values()
    spans = [(seconds(job["started_at"]), seconds(job["ended_at"] or "2100-01-01T00:00Z"), job) for job in jobs]
    xids = [(seconds(event["at"]), event) for event in node.ask("events", window="24h", kinds="xid")["events"]]
    export = [BINARY, "export", "--window", "24h", "--metrics", ",".join(DCGM_FIELDS)]
    scraped = set()
    for row in csv.DictReader(subprocess.check_output(export, env=node.env, text=True).splitlines()):
        at, index = seconds(row["timestamp"]), int(row["index"])
        if (at // INTERVAL, index) in scraped:
            continue
        scraped.add((at // INTERVAL, index))
        labels = gpu("node-a", index, UUID=row["uuid"])
        for job in (job for start, end, job in spans if start <= at < end and index in job["gpu_indices"]):
            kind, name = job["job_id"].split("@")[0].split(":")
            labels |= pod(name) if kind == "pod" else {"hpc_job": name}
        values = {field: float(row[name]) * factor for name, (field, factor) in DCGM_FIELDS.items() if row[name]}
        last_xid = next((event["xid"] for when, event in xids if when <= at and event["index"] == index), 0)
        yield at, [(labels, values | {"DEV_XID_ERRORS": last_xid})]


@pytest.fixture(scope="module")
def schemas(pair):
    """In place of the node, the fleet that reads its own series. In place of that, one that reads dcgm-exporter's."""
    load(pair.backend, series_of(scrapes_of(pair.node)))
    eventually(lambda: len(query(pair.backend, "DCGM_FI_DEV_XID_ERRORS", time=pair.end)) >= 8)
    with Node() as hub:
        hub.set_clock(pair.node.now())
        serve_fleet(hub, pair.backend.url, "--fleet-schema", "dcgm", "--fleet-stale-after", "5m")
        both = Pair(pair.hub, hub, pair.backend)
        both.end = pair.end
        yield both


def test_with_both_schemas_gpulores_own_is_read_and_the_other_named(schemas):
    own, dcgms = schemas.ask("peak", hours=1)
    assert (own["resolution_seconds"], dcgms["resolution_seconds"]) == (STEP, INTERVAL)
    assert "--fleet-schema dcgm" in str(own["notes"])


def test_both_schemas_give_the_same_readings(schemas):
    gauges = ["gpu_utilization_percent", "memory_used_mib", "power_draw_watts", "temperature_celsius"]
    for own, dcgms in schemas.rows("stats", "gpus", metrics=",".join([*gauges, "energy_joules"])):
        same(own, dcgms, "host", "index", "uuid")
        for mine, theirs in ((own["metrics"][metric], dcgms["metrics"][metric]) for metric in gauges):
            close(mine, theirs, "mean", "coverage", rel=0.02)
            assert 0.9 * mine["max"] <= theirs["max"] <= mine["max"]
        close(own["metrics"]["energy_joules"], dcgms["metrics"]["energy_joules"], "increase", rel=0.01)


@pytest.mark.parametrize("group_by", ["slurm_job", "namespace"])
def test_both_schemas_charge_each_allocation_the_same(schemas, group_by):
    answers = schemas.ask("usage", group_by=group_by, limit=100)
    close(*(answer["total"] for answer in answers), "allocated_gpu_hours", "busy_gpu_hours", "energy_kwh", rel=0.02)
    own, dcgms = ({group["key"]: group for group in answer["groups"]} for answer in answers)
    for key in own.keys() - {None, "unknown"}:
        for field in ("allocated_gpu_hours", "busy_gpu_hours", "unused_gpu_hours"):
            assert dcgms[key][field] == pytest.approx(own[key][field] or 0, rel=0.03, abs=0.06), (key, field)


def test_both_schemas_have_the_same_jobs(schemas):
    own, dcgms = (scheduled(answer, schemas.end - 20 * 3600) for answer in schemas.ask("jobs", hours=5, limit=100))
    # A job that begins as the window ends is taken to have begun half a scrape earlier.
    dcgms = {job_id: job for job_id, job in dcgms.items() if seconds(job["started_at"]) < schemas.end - INTERVAL}
    assert own.keys() == dcgms.keys() and len(own) > 3
    for job_id, job in own.items():
        same(job, dcgms[job_id], "gpu_indices")
        assert seconds(dcgms[job_id]["started_at"]) == pytest.approx(seconds(job["started_at"]), abs=INTERVAL)


def test_diagnosis_from_dcgm_exporter_finds_the_days_troubles_and_no_others(schemas):
    own, dcgms = (
        {(finding["index"], finding["kind"]) for finding in hub.ask("diagnose")["findings"]}
        for hub in (schemas.node, schemas.hub)
    )
    told = {(2, "thermal_throttle"), (5, "memory_leak"), (6, "idle_holder"), (7, "xid"), (7, "allocated_unused")}
    assert told <= dcgms <= own
