"""Two made-up hours of dcgm-exporter's series, with each of its traps, in a real backend."""

import contextlib
import json
from datetime import datetime
from urllib.parse import urlencode

import pytest
from backends import Prometheus, query, serve_fleet
from dcgm_exporter import INTERVAL, fields, gpu, load, pod, story, uuid
from frontend import Frontend, refusal
from harness import DEMO_TIME, Node, VictoriaMetrics, eventually, fetch
from pytest import approx

HOURS = 2
END = HOURS * 3600
# Scrapes do not fall on round times.
BEGAN = DEMO_TIME - END - 8.317
BLANK = 2_147_483_634


def energy(watts, t):
    return {"DEV_TOTAL_ENERGY_CONSUMPTION": (5e6 + watts * t) * 1000}


def training(t):
    readings = fields(97 if t == 3000 else 80, 60_000, 300, **energy(300, t))
    return [(gpu("a", 0, **pod("vision/train-0")), readings)]


def one_pod_after_another(t):
    labels = gpu("a", 1, **pod("vision/eval" if t < 3600 else "research/notebook"))
    return [(labels, fields(*((50, 70_000) if t < 3600 else (0, 3000)), 100, **energy(100, t)))]


def fallen(t):
    """Its exporter is new: it spells the host otherwise, and starts a series for each XID."""
    labels = gpu("b", 0, Hostname="", hostname="b", **(pod("nlp/doomed") if t <= 6000 else {}))
    xid = 0 if t < 1800 else 13 if t < 6000 else 79
    return [(labels, fields(0 if t >= 6000 else 90, 0, 50)), (labels | {"err_code": str(xid)}, {"DEV_XID_ERRORS": xid})]


def spoilt(t):
    """Sentinels now and then, no sensor on its memory, and a counter that dips by a millijoule."""
    readings = fields(*([BLANK] * 2 if t % 1200 == 600 else (0, 0)), 50, DEV_MEMORY_TEMP=0, **energy(50, t))
    if t == 5400:
        readings["DEV_TOTAL_ENERGY_CONSUMPTION"] -= 50 * INTERVAL * 1000 + 1
    return [(gpu("b", 1, Hostname="", hostname="b"), readings)]


def partitioned(t):
    def instance(number, profile, size, used, activity, **more):
        memory = {"DEV_FB_USED": used, "DEV_FB_FREE": size - used, "DEV_FB_RESERVED": 0}
        readings = fields(0, 0, 200, PROF_GR_ENGINE_ACTIVE=activity, **energy(200, t)) | memory
        return gpu("mig", 0, GPU_I_ID=str(number), GPU_I_PROFILE=profile, **more), readings

    return [instance(1, "3g.60gb", 60_000, 30_000, 0.8, **pod("serving/chat")), instance(2, "1g.20gb", 20_000, 10, 0)]


def shared(t):
    return [(gpu("hpc", 0, hpc_job=job), fields(60, 40_000, 240, **energy(240, t))) for job in ("71", "72")]


def scraped_twice(t):
    return [(gpu("twice", 0, hpc_job="71", replica=replica), fields(100, 50_000, 400)) for replica in "01"]


def never_used(t):
    return [(gpu("hpc", 1, hpc_job="73"), fields(0, 0, 60))]


def vanished(t):
    return [(gpu("hpc", 2), fields(0, 0, 60))] if t < 5400 else []


def silent(t):
    return [(gpu("silent", 0), fields(0, 0, 60))] if t < 3600 else []


GPUS = [
    training,
    one_pod_after_another,
    fallen,
    spoilt,
    partitioned,
    shared,
    scraped_twice,
    never_used,
    vanished,
    silent,
]


@contextlib.contextmanager
def hub_of(url, *flags, now=DEMO_TIME):
    with Node() as hub:
        hub.set_clock(now)
        serve_fleet(hub, url, "--fleet-stale-after", "4m", *flags)
        yield hub


@contextlib.contextmanager
def loaded(kind, series, *flags):
    with kind() as backend:
        backend.start(*flags)
        load(backend, series)
        labels, points = series[-1]
        matchers = ",".join(f'{name}="{value}"' for name, value in labels.items())
        eventually(lambda: query(backend, f"{{{matchers}}}", time=points[-1][0] / 1000 + 1))
        yield backend


@pytest.fixture(scope="module", params=[VictoriaMetrics, Prometheus])
def backend(request):
    with loaded(request.param, story(GPUS, BEGAN, END)) as backend:
        yield backend


@pytest.fixture
def hub(backend):
    with Frontend(backend.url) as frontend, hub_of(frontend.url) as hub:
        hub.frontend = frontend
        yield hub


def since_start(text):
    return datetime.fromisoformat(text).timestamp() - BEGAN


def between(start, end):
    return {"start": f"{BEGAN + start + 1:.3f}", "end": f"{BEGAN + end + 1:.3f}"}


def columns(rows, names):
    return [tuple(row.get(name) for name in names.split()) for row in rows]


def test_each_gpu_is_listed_once_with_its_status_and_its_jobs(hub):
    answer = hub.ask("gpus")
    assert columns(answer["devices"], "host status gpu_utilization_percent memory_used_mib allocated_to") == [
        ("a", "ok", 80, 60_000, ["pod:vision/train-0"]),
        ("a", "ok", 0, 3000, ["pod:research/notebook"]),
        ("b", "ok", 0, 0, []),
        ("b", "ok", 0, 0, []),
        ("hpc", "ok", 60, 40_000, ["slurm:71", "slurm:72"]),
        ("hpc", "ok", 0, 0, ["slurm:73"]),
        ("hpc", "missing", None, None, []),
        ("mig", "ok", 80, 30_000, ["pod:serving/chat"]),
        ("mig", "ok", 0, 10, []),
        ("silent", "stale", None, None, []),
        ("twice", "ok", 100, 50_000, ["slurm:71"]),
    ]
    assert answer["devices"][0]["memory_total_mib"] == 81_920 and answer["devices"][0]["users"] is None
    assert not answer["complete"] and "30s apart" in str(answer["notes"])
    assert hub.ask("summary")["total_power_draw_watts"] == 300 + 100 + 50 + 50 + 200 + 240 + 400 + 60
    assert hub.ask("metrics", host="b", index=1)["memory_temperature_celsius"] is None


def test_a_past_moment_has_the_values_and_the_job_of_then(hub):
    rows = hub.ask("gpus", host="a", at=f"{BEGAN + 3010:.3f}")["devices"]
    expected = [(97, ["pod:vision/train-0"]), (50, ["pod:vision/eval"])]
    assert columns(rows, "gpu_utilization_percent allocated_to") == expected


def test_peaks_and_means_count_each_reading_once_and_no_sentinel(hub):
    answer = hub.ask("peak", **between(0, END))
    rows = {(row["host"], row["index"]): row for row in answer["gpus"]}
    wanted = {("a", 0): (97, 60_000), ("a", 1): (50, 70_000), ("b", 1): (0, 0), ("mig", 0): (60, 30_010)}
    wanted |= {("hpc", 0): (60, 40_000), ("twice", 0): (100, 50_000)}
    assert {key: (rows[key]["peak_percent"], rows[key]["peak_memory_used_mib"]) for key in wanted} == wanted
    assert since_start(rows["a", 0]["peak_at"]) == approx(3000, abs=INTERVAL)
    assert all(rows[key]["peak_memory_at"] for key in wanted)
    assert rows["a", 1]["mean_percent"] == approx(25, abs=0.3) and rows["twice", 0]["coverage"] == 1
    assert rows["silent", 0]["coverage"] == approx(0.5, abs=0.01)
    assert answer["resolution_seconds"] == INTERVAL and not answer["complete"]
    assert hub.ask("peak", host="a", **between(0, END))["complete"]


def test_energy_survives_new_series_repeats_and_a_dip(hub):
    answer = hub.ask("stats", metrics="energy_joules", **between(1800, END))
    watts = {(row["host"], row["index"]): row["metrics"]["energy_joules"]["increase"] for row in answer["gpus"]}
    wanted = {("a", 0): 300, ("a", 1): 100, ("b", 0): 50, ("b", 1): 50, ("mig", 0): 200, ("hpc", 0): 240}
    assert {key: watts[key] / 5400 for key in wanted} == approx(wanted, rel=0.02)
    assert watts["twice", 0] / 5400 == approx(400, rel=0.02)


def test_a_series_and_its_percentiles_span_a_change_of_pod(hub):
    asked = {"host": "a", "index": 1, "metrics": "gpu_utilization_percent", **between(0, END)}
    [series] = hub.ask("history", step="10m", **asked)["series"]
    assert series["mean"][:5] == [50] * 5 and series["mean"][-5:] == [0] * 5
    stats = hub.ask("stats", **asked)["gpus"][0]["metrics"]["gpu_utilization_percent"]
    assert (stats["min"], stats["p95"], stats["samples"]) == (0, 50, END // INTERVAL)


def test_usage_gives_each_allocation_its_share_and_adds_up(hub):
    answer = hub.ask("usage", group_by="job", **between(3600, END))
    figures = "allocated_gpu_hours busy_gpu_hours unused_gpu_hours energy_kwh"
    groups = dict(zip((group["key"] for group in answer["groups"]), columns(answer["groups"], figures), strict=True))
    wanted = {
        "pod:vision/train-0": (1, 0.8, 0, 0.3),
        "pod:research/notebook": (1, 0, 1, 0.1),
        "pod:nlp/doomed": (2 / 3, 0.6, 0, 0.033),
        "pod:serving/chat": (0.75, 0.6, 0, 0.15),
        "slurm:71": (1.5, 1.3, 0, 0.52),
        "slurm:72": (0.5, 0.3, 0, 0.12),
        "slurm:73": (1, 0, 1, 0.06),
        None: (0, 0, 0, 0.05 / 3 + 0.05 + 0.05 + 0.03),
    }
    assert {job: figures for job, figures in groups.items() if job != "pod:vision/eval"} == {
        job: approx(figures, abs=0.02) for job, figures in wanted.items()
    }
    assert answer["total"]["held_gpu_hours"] is None
    for grouping in ({"group_by": "gpu"}, {"group_by": "namespace"}, {"group_by": "namespace", "then_by": "job"}):
        total = hub.ask("usage", **grouping, **between(3600, END))["total"]
        assert columns([total], figures)[0] == approx(columns([answer["total"]], figures)[0], rel=1e-4)
    by_user = hub.ask("usage", group_by="user", host="a", **between(3600, END))
    assert [group["key"] for group in by_user["groups"]] == ["unknown"] and not by_user["complete"]


def test_an_xid_is_a_change_of_the_gauge_and_names_its_job(hub):
    events = hub.ask("events", **between(0, END))["events"]
    assert columns(events, "host xid pod pid") == [("b", 79, "doomed", None), ("b", 13, "doomed", None)]
    assert [since_start(event["at"]) for event in events] == approx([6000, 1800], abs=0.01)
    assert hub.ask("events", **between(6300, END))["count"] == 0


def test_diagnosis_runs_the_checks_that_have_series_and_lists_the_rest(hub):
    answer = hub.ask("diagnose")
    assert {row[:-1] for row in columns(answer["findings"], "host kind job_id active") if row[-1]} == {
        ("b", "xid", "pod:nlp/doomed"),
        ("hpc", "gpu_lost", None),
        ("hpc", "allocated_unused", "slurm:73"),
        ("a", "idle_holder", "pod:research/notebook"),
    }
    skipped = {row["check"]: row["reason"] for row in answer["skipped"]}
    assert "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL" in skipped["ecc"] and "orphaned_memory" in skipped
    assert not skipped.keys() & {"xid", "idle_holder", "memory_leak"} and answer["node_health"] == "CRITICAL"


def test_a_pod_or_a_slurm_job_is_a_job_on_all_its_nodes(hub):
    jobs = {job["job_id"]: job for job in hub.ask("jobs")["jobs"]}
    assert {name: job["outcome"] for name, job in jobs.items() if job["outcome"] != "running"} == {
        "pod:vision/eval": "exited",
        "pod:nlp/doomed": "xid",
    }
    assert len(jobs) == 8 and jobs["slurm:71"]["hosts"] == ["hpc", "twice"]
    assert since_start(jobs["pod:research/notebook"]["started_at"]) == approx(3600, abs=INTERVAL)
    peaks = {"pod:research/notebook": 3000, "pod:serving/chat": 30_000, "slurm:71": 50_000, "slurm:72": None}
    assert {name: jobs[name]["peak_memory_mib"] for name in peaks} == peaks
    report = hub.ask("job", job="eval")
    assert (report["mean_utilization_percent"], report["peak_memory_mib"]) == (50, 70_000)
    assert report["duration_seconds"] == approx(3600, abs=INTERVAL) and report["chart"]["memory_mib"][1] == 70_000
    assert fetch(f"{hub.url}/api/v1/job?" + urlencode({"job": 'eva"}'}))[0] == 404


def test_only_a_sound_gpu_without_a_job_is_free(hub):
    answer = hub.ask("free")
    assert sorted(columns(answer["gpus"], "host memory_free_mib")) == [("b", 81_000), ("mig", 19_990)]
    reasons = {row["uuid"]: row["reason"] for row in answer["passed_over"]}
    assert "xid" in reasons[uuid("b", 0)] and "slurm:73" in reasons[uuid("hpc", 1)]


def test_processes_are_unknown_and_the_answers_say_so(hub):
    for question in ("processes", "process-history"):
        answer = hub.ask(question, host="a")
        assert not answer["complete"] and "dcgm-exporter shows no processes" in str(answer["notes"])


def test_no_failed_or_partial_reply_leaves_an_answer_complete(hub):
    """Each request of a question fails in turn."""

    def partial(reply):
        return reply[0], json.dumps(json.loads(reply[1]) | {"warnings": ["a store is down"]})

    spoilers = [partial, lambda _: refusal(422, "the query exceeded a limit"), lambda reply: (200, reply[1][:20])]
    url = f"{hub.url}/api/v1/usage?host=a&group_by=pod&window=1h"
    seen = []
    hub.frontend.meddle = lambda form, reply: seen.append(form) or reply
    assert json.loads(fetch(url)[1])["complete"]
    for place in range(len(seen)):
        spoil, turns = spoilers[place % len(spoilers)], iter(range(1000))
        hub.frontend.meddle = lambda _, reply: spoil(reply) if next(turns) == place else reply  # noqa: B023
        status, text = fetch(url)
        assert status != 200 or not json.loads(text)["complete"], seen[place]
        assert any(cause in text for cause in ("a store is down", "exceeded a limit", "broke off")), text


def test_a_real_limit_of_the_backend_is_named():
    limit = "-search.maxUniqueTimeseries=3"
    with loaded(VictoriaMetrics, story(GPUS, BEGAN, END), limit) as backend, hub_of(backend.url) as hub:
        status, text = fetch(f"{hub.url}/api/v1/peak")
        assert status == 400 and "maxUniqueTimeseries" in text and "one host" in text


@pytest.mark.parametrize(
    ("labels", "host", "job"),
    [
        ({"pod": "train-0", "namespace": "vision", "container": "main"}, "a", ["pod:vision/train-0"]),
        ({"UUID": "", "uuid": "GPU-1", "pod_name": "train-0", "pod_namespace": "vision"}, "a", ["pod:vision/train-0"]),
        ({"Hostname": "", "instance": "10.0.0.7:9400"}, "10.0.0.7", None),
        ({"Hostname": "dcgm-exporter-x7k2p", "kubernetes_node": "gpu-7", "hpc_job": "5"}, "gpu-7", ["slurm:5"]),
    ],
)
def test_other_spellings_are_read_and_the_exporters_own_pod_is_no_job(labels, host, job):
    series = story([lambda t: [(gpu("a", 0, **labels), fields(80, 100, 300))]], BEGAN, END)
    with loaded(VictoriaMetrics, series) as backend, hub_of(backend.url) as hub:
        assert columns(hub.ask("gpus", host=host)["devices"], "host allocated_to") == [(host, job)]
        total = hub.ask("usage", **between(3600, END))["total"]
        assert (total["busy_gpu_hours"], total["allocated_gpu_hours"]) == (0.8, job and 1)


def test_a_short_window_long_ago_is_answered_within_the_limit_on_selectors(backend):
    with Frontend(backend.url) as frontend, hub_of(frontend.url, now=DEMO_TIME + 45 * 86400) as hub:
        peaks = hub.ask("peak", host="a", **between(0, END))
        assert [row["peak_percent"] for row in peaks["gpus"]] == [97, 50] and peaks["complete"]
        assert hub.ask("events", **between(0, END))["count"] == 2


def test_in_a_large_fleet_the_backend_finds_the_few_gpus_to_examine():
    def busy(host, index):
        return lambda t: [(gpu(host, index, hpc_job="1"), fields(90, 60_000, 300))]

    def leaking(t):
        return [(gpu("leak", 0, hpc_job="2"), fields(90, 10_000 + t, 300))]

    crowd = [busy(f"n{host}", index) for host in range(10) for index in range(8)]
    series = story([*crowd, leaking, one_pod_after_another, fallen, never_used], BEGAN, END)
    with loaded(VictoriaMetrics, series) as backend, Frontend(backend.url) as frontend, hub_of(frontend.url) as hub:
        asked = []
        frontend.meddle = lambda form, reply: asked.append(form.get("query", "")) or reply
        findings = hub.ask("diagnose")["findings"]
        assert {row["kind"] for row in findings} == {"memory_leak", "idle_holder", "xid", "allocated_unused"}
        assert not any(uuid("n5", 5) in text for text in asked)
        assert hub.ask("job", job="1")["allocated_gpu_hours"] == approx(80 * HOURS, rel=0.01)


def test_a_fault_is_found_in_a_large_fleet_after_its_gauge_has_moved_on():
    def faulty(t):
        return [(gpu("n4", 8), fields(0, 0, 60, DEV_XID_ERRORS=0 if t < 900 else 79 if t < 1800 else 94))]

    crowd = [lambda t, n=n: [(gpu(f"n{n // 8}", n % 8), {"DEV_FB_USED": 0, "DEV_GPU_UTIL": 0})] for n in range(72)]
    series = story([*crowd, faulty], BEGAN - 4 * 3600, END + 4 * 3600)
    with loaded(VictoriaMetrics, series) as backend, hub_of(backend.url) as hub:
        findings = hub.ask("diagnose", window="1h")["findings"]
        assert columns(findings, "host kind severity active") == [("n4", "xid", "critical", True)]


def test_a_partial_reply_does_not_say_that_a_job_does_not_exist(hub):
    def partial(_, reply):
        return reply[0], json.dumps(json.loads(reply[1]) | {"warnings": ["a store is down"]})

    hub.frontend.meddle = partial
    status, text = fetch(f"{hub.url}/api/v1/job?job=99")
    assert status == 503 and "a store is down" in text


def test_users_are_unknown_rather_than_without_jobs(hub):
    assert not hub.ask("jobs", user="bob")["complete"]


def test_the_report_of_a_job_on_a_mig_instance_is_the_instances(hub):
    report = hub.ask("job", job="chat")
    assert set(report["chart"]["utilization_percent"]) - {None} == {80}
    assert "examined as a whole" in str(hub.ask("diagnose", host="mig")["notes"])


def test_a_pod_label_that_changed_its_spelling_makes_an_answer_incomplete():
    def moved(t):
        labels = pod("k/old") if t < 3600 else {"pod": "old", "namespace": "k", "container": "main"}
        return [(gpu("a", 0, **labels), fields(80, 100, 300))]

    with loaded(VictoriaMetrics, story([moved], BEGAN, END)) as backend, hub_of(backend.url) as hub:
        answer = hub.ask("usage", **between(0, END))
        assert not answer["complete"] and "honorLabels" in str(answer["notes"])


def falls_again(t):
    """Its exporter shows no gauge before an XID, and it is rebooted after the first."""
    gauge = {"DEV_XID_ERRORS": 79} if 600 <= t < 1200 or t >= 6000 else {}
    counter = energy(60, t) if t < 1200 else {"DEV_TOTAL_ENERGY_CONSUMPTION": (t - 1800) * 60_000}
    return [] if 1200 <= t < 1800 else [(gpu("again", 0), fields(0, 0, 60, **gauge, **counter))]


def sweep(t):
    return [(gpu("grow", 0, **pod(f"k/size-{t // 600}")), fields(90, 10_000 + t // 600 * 3000, 300))]


def heavy_then_light(t):
    return [(gpu("light", 0, **pod("k/heavy" if t < 3600 else "k/light")), fields(100, 9000, 390 if t < 3600 else 120))]


def namesakes(t):
    labels = pod("k/worker-0") if t < 1800 or t >= 5400 else {}
    return [(gpu("twin", 0, **labels), fields(*((90, 70_000) if t < 1800 else (30, 9000) if labels else (0, 0)), 200))]


def unified(t):
    return [(gpu("gb10", 0, **pod("k/spark")), {"DEV_GPU_UTIL": 70, "DEV_GPU_TEMP": 50, "DEV_POWER_USAGE": 40})]


def only_sentinels(t):
    readings = fields(0, 0, 60)
    return [(gpu("stuck", 0), readings if t < 5400 else dict.fromkeys(readings, BLANK))]


def lost_under_a_job(t):
    rest = [(gpu("lost", 0), fields(0, 0, 60))]
    return rest + ([(gpu("lost", 1, **pod("k/unlucky")), fields(90, 9000, 300))] if t < 5400 else [])


@pytest.fixture(scope="module", params=[VictoriaMetrics, Prometheus])
def oddities(request):
    gpus = [falls_again, sweep, heavy_then_light, namesakes, only_sentinels, lost_under_a_job, unified]
    with loaded(request.param, story(gpus, BEGAN, END)) as backend, hub_of(backend.url) as hub:
        yield hub


def test_an_xid_after_the_gauge_was_absent_is_a_new_one(oddities):
    events = oddities.ask("events", **between(0, END))["events"]
    assert [since_start(event["at"]) for event in events] == approx([6000, 600], abs=1)
    assert "again" not in [offer["host"] for offer in oddities.ask("free")["gpus"]]


@pytest.mark.parametrize("host", ["grow", "light"])
def test_one_job_after_another_is_no_leak_and_no_hang(oddities, host):
    assert oddities.ask("diagnose", host=host)["findings"] == []


def test_a_pods_name_that_is_used_again_means_the_latest(oddities):
    report = oddities.ask("job", job="worker-0")
    assert since_start(report["started_at"]) == approx(5400, abs=INTERVAL)
    assert (report["mean_utilization_percent"], report["peak_memory_mib"]) == (30, 9000)
    assert "latest pod of that name" in str(report["notes"])


def test_a_gpu_without_a_figure_of_memory_has_its_job(oddities):
    assert oddities.ask("job", job="spark")["allocated_gpu_hours"] == approx(HOURS, rel=0.01)


def test_a_gpu_that_shows_only_sentinels_is_not_ok(oddities):
    answer = oddities.ask("gpus", host="stuck")
    assert answer["devices"][0]["status"] == "lost" and not answer["complete"]


def test_a_job_whose_gpu_vanished_lost_it(oddities):
    assert oddities.ask("job", job="unlucky")["outcome"] == "gpu_lost"
    assert "gpulore forget" not in str(oddities.ask("diagnose", host="lost")["findings"])
