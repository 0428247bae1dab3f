"""The dashboards' and rules' queries, on a real backend that the demo feeds by push and by scrape."""

import itertools
import json
import re
import subprocess
import time

import pytest
import yaml
from backends import Prometheus, api
from dcgm_exporter import load
from harness import ROOT, Node, VictoriaMetrics, eventually, tool

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "deploy/dashboards").glob("*.json"))}
RULES = ROOT / "deploy/alerts/rules.yaml"
HOST = "node-a"
GRAFANAS_OWN = {"__rate_interval": "1m", "__range": "21600s"}
# A node that is only scraped has no export to report on.
ONLY_WITH_EXPORT = {"gpulore_export_lag_seconds", "gpulore_export_refused_points_total"}
# The demo has none while this runs. test_export.py sees that one pushed and scraped.
ONLY_AFTER_AN_XID = {"gpulore_xid_last_seen_seconds"}


@pytest.fixture(scope="module", params=["pushed", "scraped"])
def backend(request):
    with Node() as node, VictoriaMetrics() as backend:
        if request.param == "pushed":
            backend.start()
            node.env["OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"] = backend.otlp_url
            node.env["OTEL_METRIC_EXPORT_INTERVAL"] = "1000"
        else:
            job = {"job_name": "gpulore", "scrape_interval": "1s", "static_configs": [{"targets": [node.url]}]}
            (backend.dir / "scrape.yaml").write_text(json.dumps({"scrape_configs": [job]}))
            backend.start(f"-promscrape.config={backend.dir}/scrape.yaml")
        node.serve_demo("--host-name", HOST, "--otlp-step", "1s")
        # A pushed point has the node's time, and a scraped one the backend's.
        backend.now = node.now if request.param == "pushed" else time.time
        # A rate needs a few points.
        eventually(lambda: query(backend, "count_over_time(hw_energy_joules_total[5m]) > 3"), within=120)
        yield backend


def query(backend, expression, instant=True):
    now = int(backend.now())
    if instant:
        return api(backend, "query", query=expression, time=now)["result"]
    return api(backend, "query_range", query=expression, start=now - 300, end=now, step=15)["result"]


def filled(text, variables):
    return re.sub(r"\$(\w+)", lambda match: variables[match[1]], text)


def variables_of(backend, dashboard):
    """Each variable as Grafana sets it at first: All, or its first choice."""
    variables = dict(GRAFANAS_OWN)
    for variable in (variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        matching = {"match[]": filled(selector, variables), "start": backend.now() - 300, "end": backend.now()}
        choices = api(backend, f"label/{label}/values", **matching)
        assert choices, variable["name"]
        variables[variable["name"]] = variable.get("allValue", choices[0])
    return variables


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_panel_has_data_and_the_labels_that_it_shows(backend, name):
    variables = variables_of(backend, DASHBOARDS[name])
    for panel in DASHBOARDS[name]["panels"]:
        for target in panel["targets"]:
            expression, instant = filled(target["expr"], variables), target.get("instant", False)
            print(panel["title"], expression)
            result = eventually(lambda: query(backend, expression, instant))  # noqa: B023
            labels = {label for series in result for label in series["metric"]}
            assert labels >= set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))), panel["title"]


def test_the_fleets_totals_are_the_nodes(backend):
    variables = variables_of(backend, DASHBOARDS["fleet"])
    stats = [panel for panel in DASHBOARDS["fleet"]["panels"] if panel["type"] == "stat"]
    shown = {
        p["title"]: float(query(backend, filled(p["targets"][0]["expr"], variables))[0]["value"][1]) for p in stats
    }
    assert (shown["GPUs observed"], shown["GPUs not observed"]) == (8, 0)
    assert 0 < shown["Utilization"] <= 1 and 8 * 50 < shown["Power"] < 8 * 750


def test_every_rule_runs_on_series_and_labels_that_exist(backend):
    for rule in (rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]):
        query(backend, rule["expr"])
        shown = set(re.findall(r"\$labels\.(\w+)", json.dumps(rule["annotations"])))
        for name in set(re.findall(r"\bgpulore_\w+", rule["expr"])) - ONLY_AFTER_AN_XID:
            if name not in ONLY_WITH_EXPORT or not query(backend, 'up{job="gpulore"}'):
                series = eventually(lambda name=name: query(backend, name))
                assert set(series[0]["metric"]) >= shown, rule["alert"]


@pytest.mark.parametrize("kind", [VictoriaMetrics, Prometheus])
def test_processes_that_follow_each_other_are_not_added_up(kind):
    """Each holds 70 bytes for 75 s. Pushed series do not end, so Prometheus would show four of them at once."""
    end = int(time.time()) // 15 * 15
    times = [at * 1000 for at in range(end - 585, end + 1, 15)]
    gpu = {"host_name": HOST, "hw_id": "GPU-0"}
    owner = {"process_owner": "ada", "k8s_namespace_name": "ml", "slurm_job_id": "7"}
    memory = {"__name__": "gpulore_process_memory_usage_bytes", **gpu, **owner}
    series = [(memory | {"process_pid": str(n)}, [(at, 70) for at in times[n : n + 5]]) for n in range(0, 40, 5)]
    variables = dict.fromkeys(("host", "user", "namespace"), ".*") | GRAFANAS_OWN
    with kind() as backend:
        backend.start()
        backend.now = lambda: end
        load(backend, [*series, ({"__name__": "gpulore_gpu_up", **gpu}, [(at, 1) for at in times])])
        panels = [panel for panel in DASHBOARDS["processes"]["panels"] if panel["title"].startswith("Memory by ")]
        sums = [target["expr"] for panel in panels for target in panel["targets"] if "sum by" in target["expr"]]
        assert len(sums) == 3
        for expression in sums:
            [row] = eventually(lambda: query(backend, filled(expression, variables), instant=False))  # noqa: B023
            assert {float(value) for _, value in row["values"]} == {70}


def test_the_rules_fire_and_end_as_their_tests_say():
    subprocess.run([tool("promtool"), "test", "rules", RULES.with_suffix(".test.yaml")], check=True)


def test_prometheus_can_parse_every_panels_query(tmp_path):
    """VictoriaMetrics accepts more than PromQL."""
    variables = dict.fromkeys(("host", "gpu", "user", "namespace"), "x") | GRAFANAS_OWN
    targets = [target for board in DASHBOARDS.values() for panel in board["panels"] for target in panel["targets"]]
    rules = [{"record": f"panel{n}", "expr": filled(target["expr"], variables)} for n, target in enumerate(targets)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    subprocess.run([tool("promtool"), "check", "rules", tmp_path / "panels.yaml"], check=True)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_have_their_own_ids_and_places_and_use_the_chosen_data_source(name):
    panels = DASHBOARDS[name]["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert all(panel["datasource"]["uid"] == "${datasource}" for panel in panels)
    places = [panel["gridPos"] for panel in panels]
    cells = [
        cell
        for at in places
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) < 24
