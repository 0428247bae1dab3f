"""The push into a real VictoriaMetrics, and /metrics through Prometheus's own checker."""

import re
import subprocess
import time

from backends import push_to, query
from harness import eventually, fetch, tool

# What a scrape shows of the recorder itself.
ONLY_SCRAPED = {"gpulore_source_up", "gpulore_rejected_samples_total"}


def test_a_scrape_passes_promtool_and_has_the_names_and_labels_of_the_push(node, victoria_metrics):
    job = node.spawn("sleep", "600")
    node.drive({"gpu0.compute": f"{job.pid}:900", "gpu0.sm": f"{job.pid}:50", "gpu0.fans": 1, "gpu0.gpm": 1})
    node.env["GPULORE_INTERVAL"] = "100ms"
    victoria_metrics.start()
    push_to(node, victoria_metrics, "1s")
    node.serve()
    node.drive({"gpu0.xids": "79"})

    def scraped_series_are_pushed_too():
        text = fetch(f"{node.url}/metrics")[1]
        assert "gpulore_finding{" in text and "gpulore_process_memory_usage_bytes{" in text
        assert "gpulore_xid_last_seen_seconds{" in text
        rows = query(victoria_metrics, 'last_over_time({host_name!=""}[1m])')
        for name, labels in re.findall(r"^(\w+)\{(.*)\} ", text, re.MULTILINE):
            wanted = {("__name__", name), *re.findall(r'(\w+)="([^"]*)"', labels)}
            wanted.remove(("scraped", "true"))
            assert name in ONLY_SCRAPED or any(wanted <= row["metric"].items() for row in rows), wanted
        return text

    text = eventually(scraped_series_are_pushed_too)
    checked = subprocess.run([tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_an_outage_and_a_kill_leave_no_hole(node, victoria_metrics):
    node.env.update(GPULORE_INTERVAL="100ms", GPULORE_FLUSH_INTERVAL="1s")
    push_to(node, victoria_metrics, "1s")
    node.serve()
    start = int(time.time()) + 1
    eventually(lambda: time.time() > start + 1)
    node.drive({"gpu0.util": 96})
    eventually(lambda: node.ask("gpus")["devices"][0]["gpu_utilization_percent"] == 96)
    node.drive({"gpu0.util": 10})
    end = int(time.time()) + 2
    eventually(lambda: time.time() > end + 3)
    (source,) = (source for source in node.ask("status")["sources"] if source["name"] == "otlp")
    assert not source["ok"] and "refused" in source["detail"].lower()
    node.server.kill()
    node.server.wait()

    victoria_metrics.start()
    node.serve()
    (own,) = node.ask("history", start=start, end=end, step="1s")["series"]
    expected = [peak / 100 for peak in own["max"] if peak is not None]
    assert 0.96 in expected

    def arrived():
        rows = query(victoria_metrics, f"gpulore_gpu_utilization_max_ratio[{(end - start) * 1000 - 1}ms]", time=end)
        return [float(value) for row in rows for _, value in row["values"]] == expected

    eventually(arrived)
